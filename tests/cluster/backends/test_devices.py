"""Which devices workers really get, from a device plugin on a node that has more than they ask for."""

import contextlib
import json
import re
from pathlib import Path

import pytest

import tfx_k8s_trainer
from dev.cluster import device_plugin
from dev.cluster.device_plugin import Offer
from tests.support import cli, pods
from tests.support.waiting import wait_for

pytestmark = pytest.mark.disruptive
AMD = Offer("amd.com/gpu", naming="none")
SLICES = "nvidia.com/mig-1g.5gb"


@pytest.fixture
def plug_in(cluster, namespace):
    with contextlib.ExitStack() as plugins:
        yield lambda offer: plugins.enter_context(device_plugin.running(cluster, cluster.nodes[0], offer))
        namespace.kubectl("delete", "pod/neighbour", "--grace-period=0", "--force", "--ignore-not-found")


@pytest.fixture
def train(cluster, namespace):
    def look():
        import glob
        import os

        from tfx_k8s_trainer import worker
        from tfx_k8s_trainer._runtime.tasks import cuda

        numbers = [int(uuid[:2], 16) for uuid in cuda.look().get("gpus", ())]
        numbers += [int(path[-3:]) for path in glob.glob("/dev/dri/renderD*") if os.access(path, os.W_OK)]
        found = {"devices": numbers, "is_privileged": os.path.exists("/dev/kmsg"), "path": os.environ["PATH"]}
        Path(worker.context().output_dir, str(worker.context().rank)).write_text(json.dumps(found))

    def train(**args):
        """What each rank found, and the run's warnings."""
        usual = {**namespace.args, "image": cluster.lean_image, "framework": "pytorch", "startup_timeout": 120}
        result = tfx_k8s_trainer.run(look, root=namespace.root, training_args=usual | args)
        ranks = [json.loads(path.read_text()) for path in sorted(Path(result.output_dir).iterdir())]
        return ranks, json.loads(Path(result.run_dir, "run.json").read_text())["warnings"]

    return train


def neighbours_device(cluster, namespace, resource):
    """Another tenant's pod takes one, and keeps it."""
    command = ["sh", "-c", "echo /dev/nvidia[0-9]* /dev/nvidia-caps/* /dev/dri/*; exec sleep 600"]
    container = {"name": "it", "image": cluster.image, "command": command, "resources": {"limits": {resource: 1}}}
    metadata = {"name": "neighbour"}
    namespace.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": [container]}})
    files = wait_for(lambda: namespace.kubectl("logs", "neighbour", check=False), "the neighbour", 120)
    return int(re.findall(r"(?:nvidia|cap|renderD)(\d+)", files)[-1])


def in_the_template(resource):
    return {"pod_template": pods.in_worker(resources={"limits": {resource: 1}})}


@pytest.mark.parametrize(
    ("offer", "stays_privileged"),
    [
        pytest.param(Offer(naming="variable"), True, id="variable"),
        pytest.param(Offer(naming="mounts"), True, id="mounts"),
        pytest.param(Offer(naming="none"), True, id="gke"),
        pytest.param(AMD, False, id="amd"),
        pytest.param(Offer(SLICES, sliced=True), True, id="mig-in-the-template"),
        pytest.param(Offer(naming="void", sliced=True), True, id="cdi-with-slices-of-one-gpu"),
        pytest.param(Offer("other.test/vgpu", naming="void"), False, id="uncounted-in-the-template"),
    ],
)
def test_two_workers_and_a_neighbour_have_a_device_each(cluster, namespace, plug_in, train, offer, stays_privileged):
    plug_in(offer)
    taken = neighbours_device(cluster, namespace, offer.resource)
    by_argument = {"num_gpus_per_worker": 1, "gpu_resource": offer.resource}
    asking = by_argument if offer.resource.endswith("/gpu") else in_the_template(offer.resource)
    ranks, warnings = train(num_workers=2, framework="tensorflow", **asking)  # which is privileged by default
    (first,), (second,) = (rank["devices"] for rank in ranks)
    assert len({first, second, taken}) == 3
    assert [rank["is_privileged"] for rank in ranks] == [stays_privileged] * 2
    assert ["nothing says which are its own" in text for text in warnings] == [True] * (not stays_privileged)
    assert ranks[0]["path"].endswith(":/usr/local/nvidia/bin") != offer.is_amd


def test_privilege_that_is_asked_for_is_refused_unless_the_worker_has_the_whole_node(plug_in, train):
    plug_in(Offer(count=2, naming="void", driver="library"))
    with pytest.raises(tfx_k8s_trainer.TrainingError, match=r"(?s)sees 2 GPU.*which are its own.*Leave privileged out"):
        train(num_gpus_per_worker=1, privileged=True)
    ranks, warnings = train(num_gpus_per_worker=2, privileged=True)
    assert ([rank["devices"] for rank in ranks], warnings) == ([[0, 1], [0, 1]], [])


def test_an_image_without_python_is_not_blamed_on_the_gpu_probe(plug_in, train):
    plug_in(Offer())
    with pytest.raises(tfx_k8s_trainer.TrainingError, match=r"(?s)cannot start: .*absent.*3\.9"):
        train(num_gpus_per_worker=1, python="absent", privileged=True)


def test_gpus_without_a_driver_are_not_blamed_on_the_framework(plug_in, train):
    plug_in(Offer(driver="none"))
    with pytest.raises(tfx_k8s_trainer.TrainingError, match=r"(?s)cannot load NVIDIA's driver.*LD_LIBRARY_PATH"):
        train(num_gpus_per_worker=1)


def test_the_group_that_amds_files_need_is_named_and_the_cure_works(plug_in, train):
    plug_in(AMD)
    args = {"num_gpus_per_worker": 1, "gpu_resource": AMD.resource, "privileged": False}
    with pytest.raises(tfx_k8s_trainer.TrainingError, match=f"/dev/kfd.*group {device_plugin.AMD_GROUP}") as error:
        train(**args)
    (rank,), _ = train(**args, pod_template=json.loads(re.search(r"pod_template: (\{.*\})", str(error.value))[1]))
    assert len(rank["devices"]) == 1


def test_doctor_loads_the_driver_and_finds_that_the_framework_was_built_for_cpus(cluster, namespace, plug_in):
    plug_in(Offer(naming="none", driver="library"))
    args = {**namespace.args, "image": cluster.lean_image, "framework": "jax", "num_gpus_per_worker": 2}
    findings = cli.data("doctor", "--accelerators", "--no-probe", *cli.settings(args | {"num_workers": 2}), status=1)
    workers, driver, devices, _ = (f"{each['status']}: {each['message']}" for each in findings[-4:])
    assert re.match(f"ok: 2 worker.s. ran on {cluster.nodes[0]}", workers)
    assert driver == "ok: NVIDIA's driver loads, for CUDA up to 12.8."
    assert devices.startswith("failed: On rank 0, jax sees 0 of its 2 GPU(s). Use a build")
    namespace.assert_empty()
