"""A real Kubernetes on one Linux machine, with no Docker, no image registry and no route out.

From Python, with dev.cluster.local.LocalCluster:

    with LocalCluster.temporary() as cluster, cluster.namespace() as namespace:
        namespace.kubectl("get", "pods")
"""
