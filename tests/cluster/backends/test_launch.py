"""Who owns a launch's Job, which nodes its pods keep off, and when it gives its nodes up."""

import contextlib
import dataclasses
import json
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tfx_k8s_trainer
from tests.support import cli, plans, pods
from tests.support.waiting import wait_for
from tfx_k8s_trainer import worker
from tfx_k8s_trainer._backends.kubernetes import labels, preflight
from tfx_k8s_trainer._backends.kubernetes.backend import KubernetesBackend

NOWHERE = {"nodeSelector": {"pool": "none"}}
FREEZER = Path("/sys/fs/cgroup/freezer")
IMPATIENT_AGENT = """
import runpy, sys
sys.argv = sys.argv[-1:]
sys.path.insert(0, sys.argv[0])
from tfx_k8s_trainer._protocol import timeouts
timeouts.KILL = 1
runpy.run_path(sys.argv[0], run_name="__main__")
"""
KARPENTER = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "nodepools.karpenter.sh"},
    "spec": {
        "group": "karpenter.sh",
        "scope": "Cluster",
        "names": {"plural": "nodepools", "kind": "NodePool"},
        "versions": [
            {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": {"type": "object"}}}
        ],
    },
}


@pytest.fixture
def launch_of(cluster, namespace):
    """Makes a launch whose workers only sleep."""

    def make(name="taxi", owner=None, **args):
        plan = plans.plan(name, image=cluster.lean_image, python=["sh", "-c", "sleep 600"], **args)
        backend = stack.enter_context(contextlib.closing(KubernetesBackend(plan)))
        backend.placement = dataclasses.replace(preflight.default_placement(plan, namespace.name), owner=owner)
        launch = backend.launch(plan, "ab12", lambda event: None)
        stack.callback(launch.detach)
        return launch

    with contextlib.ExitStack() as stack:
        yield make


def calling_pod(namespace, name):
    spec = {**NOWHERE, "containers": [{"name": "main", "image": "none"}]}
    namespace.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
    return {"apiVersion": "v1", "kind": "Pod", "name": name, "uid": namespace.get(f"pod/{name}")[0]["metadata"]["uid"]}


@pytest.mark.parametrize("more_rules", [[], [cli.MAY_OWN_JOBS]], ids=["owners are enforced", "they are not"])
def test_adopted_workers_outlive_the_pod_that_made_them(namespace, monkeypatch, launch_of, more_rules):
    def owners():
        (job,) = namespace.get("jobs")
        return [owner["name"] for owner in job["metadata"].get("ownerReferences", [])]

    monkeypatch.setenv("KUBECONFIG", str(namespace.service_account("runner", cli.ROLE["rules"] + more_rules)))
    first = launch_of(owner=calling_pod(namespace, "first"), pod_template={"spec": NOWHERE})
    first.start(0, ())
    first.detach()
    assert owners() == (["first"] if more_rules else [])
    launch_of(owner=calling_pod(namespace, "retry"), pod_template={"spec": NOWHERE}).adopt()
    namespace.kubectl("delete", "pod", "first", "--cascade=foreground")
    assert owners() == (["retry"] if more_rules else [])


@pytest.mark.disruptive
def test_with_karpenter_pods_keep_off_a_bad_node_and_do_not_name_it(cluster, namespace, monkeypatch, launch_of):
    """Karpenter passes over a pod that names a node. Here only its API is installed, and the scheduler judges."""

    def placed(run, count):
        found = [pod for pod in namespace.get("pods", f"{labels.RUN}={run}") if "nodeName" in pod["spec"]]
        return found if len(found) == count else None

    bad, good = cluster.nodes
    cli.hold_only_the_role(namespace, monkeypatch)
    pods.set_quota(namespace, **{"limits.memory": "9Gi"})
    namespace.apply(KARPENTER)
    try:
        wait_for(lambda: cluster.kubectl("get", "--raw=/apis/karpenter.sh", check=False), "Karpenter's API")
        afresh = launch_of("afresh", num_workers=4, memory_per_worker="64Mi")
        afresh.start(0, {bad})
        started = wait_for(lambda: placed("afresh", 4), "four pods")
        assert {pod["spec"]["nodeName"] for pod in started} == {good}

        pinned = {"spec": {"nodeSelector": {"kubernetes.io/hostname": bad}}}
        running = launch_of("running", pod_template=pinned, memory_per_worker="64Mi")
        running.start(0, ())
        (lost,) = wait_for(lambda: placed("running", 1), "a pod of another run on that node")
        running.replace(0, pods.name_of(lost), {bad})
        wait_for(lambda: "anti-affinity" in json.dumps(namespace.get("pods", f"{labels.RUN}=running")), "a refusal")
        assert "nodeAffinity" not in json.dumps(namespace.get("jobs,pods"))
    finally:
        cluster.kubectl("delete", "customresourcedefinition", KARPENTER["metadata"]["name"])
    for launch in (afresh, running):
        launch.terminate(with_retries=False)
        launch.remove(with_retries=False)
    wait_for(lambda: not namespace.get("pods", f"!{labels.RUN}"), "the idle pods to go with their Jobs")


def test_a_run_keeps_its_nodes_beside_an_older_one_that_waits_for_other_devices(cluster, namespace, launch_of):
    def notes(run):
        return namespace.get("jobs", f"{labels.RUN}={run}")[0]["metadata"]["annotations"]

    device = pods.in_worker(resources={"limits": {pods.offer(cluster, namespace, places_a_node=1): 1}})
    launch_of("a-devices", num_workers=3, pod_template=device).start(0, ())
    wait_for(lambda: labels.IN_GANG_QUEUE in notes("a-devices"), "the older run to wait")
    one_on_each_node = pods.in_worker(ports=[{"containerPort": 2290, "hostPort": 2290}])
    launch_of("b-plain", num_workers=3, pod_template=one_on_each_node).start(0, ())
    launch_of("c-devices", num_workers=3, pod_template=device).start(0, ())
    wait_for(lambda: labels.IN_GANG_QUEUE in notes("b-plain"), "the plain run to wait")
    wait_for(lambda: notes("c-devices").get(labels.IN_GANG_QUEUE) == "a-devices", "the rival to yield")
    assert notes("b-plain")[labels.IN_GANG_QUEUE] == ""


@pytest.mark.disruptive
@pytest.mark.parametrize(
    ("python", "seconds", "keeps_its_pod"),
    [(["python3"], 22, True), (["python3", "-c", IMPATIENT_AGENT], 4, False)],
    ids=["the agent waits", "the agent gives up"],
)
def test_a_node_is_not_banned_for_a_process_that_is_slow_to_end(cluster, namespace, python, seconds, keeps_its_pod):
    """Under cgroup v1 a frozen process cannot die, like one whose GPU has not let go."""
    if not FREEZER.is_dir():
        pytest.skip("it needs the freezer of cgroup v1")

    def train(config):
        if worker.context().attempt > 1:
            return os.environ["TFX_K8S_TRAINER_POD"]
        os.mkdir(config["group"])
        Path(config["group"], "cgroup.procs").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
        Path(config["group"], "freezer.state").write_text("FROZEN")
        Path(config["note"]).write_text(os.environ["TFX_K8S_TRAINER_POD"])
        raise ValueError("once")

    def thaw_later():
        wait_for(note.exists, "the frozen process", 120)
        time.sleep(seconds)
        (state,) = FREEZER.rglob(f"{namespace.name}/freezer.state")
        state.write_text("THAWED")

    note = namespace.root / "first-pod"
    config = {"group": str(FREEZER / namespace.name), "note": str(note)}
    only_node = {"spec": {"nodeSelector": {"kubernetes.io/hostname": cluster.nodes[0]}}}
    args = {**namespace.args, "image": cluster.lean_image, "framework": "jax", "pod_template": only_node}
    args |= {"python": python, "privileged": True, "max_restarts": 1, "startup_timeout": 60}
    with ThreadPoolExecutor() as threads:
        thawing = threads.submit(thaw_later)
        result = tfx_k8s_trainer.run(train, config, root=namespace.root / "root", training_args=args)
        thawing.result()
    assert (result.value == note.read_text()) == keeps_its_pod
