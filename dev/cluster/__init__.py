"""A real Kubernetes on one Linux machine, with no Docker, no image registry and no route out.

`keeper`, `node` and `device_plugin` run in processes of their own. Tests use dev.cluster.local.LocalCluster:

    with LocalCluster.temporary() as cluster, cluster.namespace() as namespace:
        namespace.kubectl("get", "pods")
"""
