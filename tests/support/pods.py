"""Finding a run's pods, and making trouble for them."""

import json

from tests.support.waiting import wait_for

INDEX = "batch.kubernetes.io/job-completion-index"


def worker_pod(namespace, index):
    """The live pod of this worker, once there is exactly one."""

    def find():
        pods = [pod for pod in namespace.get("pods", f"{INDEX}={index}") if "deletionTimestamp" not in pod["metadata"]]
        return pods[0] if len(pods) == 1 else None

    return wait_for(find, f"the pod of worker {index}", 120)


def name_of(item):
    return item["metadata"]["name"]


def evict(namespace, pod):
    """Through the Eviction API, as `kubectl drain` does."""
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name_of(pod)}}
    path = f"/api/v1/namespaces/{namespace.name}/pods/{name_of(pod)}/eviction"
    namespace.kubectl("create", f"--raw={path}", "--filename=-", input=json.dumps(eviction))


def set_quota(namespace, **hard):
    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "team"}, "spec": {"hard": hard}}
    namespace.apply(quota)
    wait_for(lambda: namespace.get("resourcequota/team")[0].get("status", {}).get("used"), "the quota's status", 120)


def enforce(namespace, level):
    namespace.kubectl(
        "label", "--overwrite", f"namespace/{namespace.name}", f"pod-security.kubernetes.io/enforce={level}"
    )


def in_worker(**fields):
    """A pod_template that changes our container."""
    return {"spec": {"containers": [{"name": "worker", **fields}]}}


def offer(cluster, namespace, places_a_node):
    """Gives each node some of a resource that only this namespace asks for, and returns its name."""
    resource = f"example.com/{namespace.name}"
    for node in cluster.nodes:
        capacity = json.dumps({"status": {"capacity": {resource: str(places_a_node)}}})
        cluster.kubectl("patch", "node", node, "--subresource=status", f"--patch={capacity}")
    wait_for(lambda: all(resource in node["status"]["allocatable"] for node in namespace.get("nodes")), "the capacity")
    return resource
