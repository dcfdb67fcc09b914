"""The root on a network mount. The caller and each node are clients of their own, as with NFS."""

import contextlib
import os
import shutil

import psutil

from dev.stores import mounts
from dev.stores.sandbox import Machine
from tests.support import checkpointed_runs, pods
from tests.support.gated_runs import MODULES, GatedRun
from tests.support.waiting import wait_for

CALLER = 4321
TIMEOUT = 40
GRACE = 5
SLACK = 45  # 25 s to remove the workers and to record the end, and the rest for a busy machine


@contextlib.contextmanager
def mounted_on_nodes(cluster, folder, **options):
    with contextlib.ExitStack() as stack:
        clients = []
        for node in cluster.nodes:
            machine = Machine(cluster.init_pid(node))
            clients.append(mounts.network_mount(machine, folder / "export", folder / "mount", **options))
            stack.callback(clients[-1].vanish)
        yield clients


def arguments(cluster, namespace, *shared):
    volumes = {str(path): {"hostPath": {"path": str(path)}} for path in shared}
    return {"backend": "kubernetes", "namespace": namespace.name, "image": cluster.image, "volumes": volumes}


def test_root_workers_that_are_squashed_hand_a_private_file_to_a_caller_who_is_not_root(
    cluster, namespace, cluster_sandbox
):
    folder = namespace.root
    mount = mounts.network_mount(cluster_sandbox, folder / "export", folder / "mount", cache_seconds=3)
    module = shutil.copy(MODULES / "checkpointed_model.py", cluster_sandbox.folder / "tmp")
    kubeconfig = shutil.copy(cluster.state.node_kubeconfig, cluster_sandbox.folder)
    os.chown(kubeconfig, CALLER, CALLER)
    cluster_sandbox.env["KUBECONFIG"] = kubeconfig
    apart = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {}}
    template = {"spec": {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}}}
    args = {**arguments(cluster, namespace, mount.path), "pod_template": template}
    root = f"{mount.root}/pipeline"
    twin_root = f"{cluster_sandbox.folder}/twin"

    def publish_both():
        twin, _ = checkpointed_runs.publish(twin_root, None, module)  # also imports what another user may not read
        os.setgroups([])
        os.setgid(CALLER)
        os.setuid(CALLER)
        published = checkpointed_runs.publish(root, checkpointed_runs.CRASH_AT, module, **args)
        shutil.rmtree(root)
        return twin, published

    # NFS passes on a process's further groups, and the workers are given the caller's.
    with mounted_on_nodes(cluster, folder, cache_seconds=3, squash_root=True, groups=[CALLER]):
        call = cluster_sandbox.start(publish_both)
        wait_for(lambda: namespace.get("pods") or call.process.poll() is not None, "the workers", 600)
        workers = namespace.get("pods")
        twin, (weights, resumed_at) = call.result()
        namespace.assert_empty()
    assert workers[0]["spec"]["securityContext"]["supplementalGroups"] == [CALLER]
    assert (weights, resumed_at) == (twin, checkpointed_runs.CRASH_AT - 1)
    assert list((folder / "export").iterdir()) == []


def test_a_mount_that_freezes_everywhere_ends_the_run_and_leaves_no_pod(cluster, namespace, cluster_sandbox):
    run = GatedRun(cluster_sandbox, namespace.root, "save")
    limits = {"timeout": f"{TIMEOUT}s", "pod_template": {"spec": {"terminationGracePeriodSeconds": GRACE}}}
    with mounted_on_nodes(cluster, namespace.root) as clients:
        run.start({**arguments(cluster, namespace, run.mount.path, run.gate), **limits})
        assert run.wait_at_gate(), run.driver.result()
        processes = processes_of(pods.worker_pod(namespace, 0))
        assert processes
        for mount in (run.mount, *clients):
            mount.freeze()
        run.open_gate()
        run.finish(TIMEOUT + GRACE + SLACK)
        assert "the storage does not answer" in str(run.error)
        namespace.assert_empty()
        wait_for(lambda: not any(process.is_running() for process in processes), "the worker's processes to end")


def processes_of(pod):
    """A pod that is deleted without grace leaves the API server at once, whatever its processes do."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError), open(f"/proc/{process.pid}/cgroup") as groups:
            if pod["metadata"]["uid"] in groups.read():
                found.append(process)
    return found
