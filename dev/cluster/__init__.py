"""A real Kubernetes on one Linux machine, with no Docker, no image registry and no route out.

with LocalCluster.temporary() as cluster, cluster.namespace() as namespace:
    namespace.kubectl("get", "pods")
"""
