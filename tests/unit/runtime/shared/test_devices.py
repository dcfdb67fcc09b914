"""Which GPUs a worker may use, for each way in which a device plugin names them."""

import pytest

from tests.support import plans
from tfx_k8s_trainer import ConfigError, _frameworks
from tfx_k8s_trainer._backends.kubernetes import preflight
from tfx_k8s_trainer._backends.kubernetes.manifests import Manifests, accelerators, pod
from tfx_k8s_trainer._protocol.causes import TaskError
from tfx_k8s_trainer._runtime.agent import gpu_probe, nvidia
from tfx_k8s_trainer._runtime.shared import devices
from tfx_k8s_trainer._runtime.shared.devices import NAMED, VISIBLE, Hardware, Sighting

CLAIM = {"claims": [{"name": "gpus"}]}
MIG = {"limits": {"nvidia.com/mig-1g.5gb": 1}}
SLICED = Hardware(1, is_sliced=True)


def placed(plan):
    return plan, preflight.default_placement(plan, "ml")


def container_of(plan):
    return pod.worker_container(Manifests(*placed(plan), "ab12").templates[0]["spec"])


def job_spec(ask, **args):
    """`ask` is num_gpus_per_worker, or the container's resources in pod_template."""
    template = {"spec": {"containers": [{"name": "worker", "resources": ask}]}}
    args |= {"num_gpus_per_worker": ask} if isinstance(ask, int) else {"pod_template": template}
    facts = accelerators.facts(container_of(plans.plan(**args)))
    return plans.job_spec(facts | {"user_variables": tuple(args.get("env", ()))}, **args)


def outcome(ask, hardware, named="", worker=0, **args):
    try:
        return devices.allocate(job_spec(ask, **args), worker, {NAMED: named, **args.get("env", {})}, hardware).gpus
    except TaskError as error:
        return error.failure.cause


@pytest.mark.parametrize(
    ("ask", "hardware", "named", "privileged", "unprivileged"),
    [
        (2, Hardware(8), "GPU-a,GPU-b", ["GPU-a", "GPU-b"], ["GPU-a", "GPU-b"]),
        (1, Hardware(8, mounted=("GPU-c",)), "void", ["GPU-c"], ["GPU-c"]),
        (2, Hardware(2), "all", ["0", "1"], ["0", "1"]),
        (0, Hardware(8), "all", [], None),
        *[(1, Hardware(8), named, "overprivileged", "setup") for named in ("", "void", "all", "0", "GPU-a,GPU-b")],
        pytest.param(2, Hardware(2), "GPU-a", ["GPU-a"], ["GPU-a"], id="two replicas of one GPU"),
        (1, SLICED, "MIG-a", ["MIG-a"], ["MIG-a"]),
        (1, SLICED, "void", "overprivileged", ["0"]),
        (MIG, Hardware(1), "MIG-a", ["MIG-a"], ["MIG-a"]),
        (MIG, Hardware(1), "", "overprivileged", ["0"]),
        ({"limits": {"nvidia.com/gpu": 1}}, Hardware(8), "GPU-a", ["GPU-a"], ["GPU-a"]),
        ({"limits": {"nvidia.com/hostdev": 1}}, Hardware(8), "all", [], None),
        (CLAIM, Hardware(2), "void", "overprivileged", ["0", "1"]),
        (CLAIM, Hardware(8), "all", "overprivileged", "setup"),
        (CLAIM, Hardware(1), "void", "overprivileged", ["0"]),
    ],
)
def test_a_worker_uses_only_gpus_that_are_known_to_be_its_own(ask, hardware, named, privileged, unprivileged):
    assert outcome(ask, hardware, named) == privileged
    assert outcome(ask, hardware, named, privileged=False) == unprivileged


@pytest.mark.parametrize(
    ("ask", "env", "expected"),
    [
        (2, {VISIBLE: "1"}, ["GPU-b"]),
        (2, {VISIBLE: "GPU-b, 0"}, ["GPU-b", "GPU-a"]),
        (2, {VISIBLE: "2"}, "setup"),
        (2, {VISIBLE: "GPU-z"}, "setup"),
        (2, {VISIBLE: ""}, []),
        (0, {VISIBLE: "0"}, "overprivileged"),
        (1, {NAMED: "GPU-z"}, "overprivileged"),
    ],
)
def test_variables_in_env_do_not_lead_to_a_neighbours_gpu(ask, env, expected):
    assert outcome(ask, Hardware(8), "GPU-a,GPU-b", env=env) == expected


@pytest.mark.parametrize(
    ("ask", "sighting", "named", "expected"),
    [
        (1, Sighting(1, ("GPU-c",)), "void", ["GPU-c"]),
        (1, Sighting(2, ("GPU-c", "GPU-d")), "all", "overprivileged"),
        (CLAIM, Sighting(2, ("GPU-c", "GPU-d")), "void", ["GPU-c", "GPU-d"]),
        (CLAIM, Sighting(2, ("GPU-c", "GPU-d")), "all", "overprivileged"),
        (CLAIM, Sighting(0, ()), "", []),
    ],
)
def test_the_gpu_probe_is_believed_unless_it_saw_too_much(ask, sighting, named, expected):
    assert outcome(ask, Hardware(8, sighting=sighting), named) == expected


def test_the_gpu_probe_names_slices_in_place_of_their_gpu():
    listing = "GPU 0: A100 (UUID: GPU-a)\n  MIG 1g.5gb     Device  0: (UUID: MIG-b)\nGPU 1: A100 (UUID: GPU-c)\n"
    assert gpu_probe.names_in(listing) == ["MIG-b", "GPU-c"]


def test_a_gpu_probe_goes_only_before_a_privileged_worker_whose_gpus_it_is_sure_to_get():
    def gpu_probes(**args):
        spec = Manifests(*placed(plans.plan(**{"num_gpus_per_worker": 2, **args})), "ab12").templates[0]["spec"]
        return [each for each in spec.get("initContainers", []) if "scout" in each["name"]]

    (only,) = gpu_probes(env={NAMED: "all"})
    assert (only["resources"]["limits"], only["securityContext"]) == ({"nvidia.com/gpu": "2"}, {"privileged": False})
    assert NAMED not in str(only)
    rival = {"spec": {"initContainers": [{"name": "it", "resources": {"limits": {"nvidia.com/gpu": 4}}}]}}
    assert not gpu_probes(pod_template=rival) + gpu_probes(privileged=False) + gpu_probes(num_gpus_per_worker=0)


def test_a_parameter_server_sees_none():
    assert outcome(1, Hardware(8), "all", worker=2, num_workers=2, num_ps=1, env={VISIBLE: "0"}) == []


def test_what_the_template_asks_for_is_promised_and_only_the_user_can_waive_it():
    hidden = {VISIBLE: "", "JAX_PLATFORMS": "cpu"}
    for ask, kind in [(1, "gpu"), (MIG, "gpu"), ({"limits": {"google.com/tpu": 4}}, "tpu")]:
        assert devices.promised(job_spec(ask), 0, hidden) == kind
        assert devices.promised(job_spec(ask, env=hidden), 0, hidden) is None


def test_a_claim_is_promised_once_it_has_brought_a_gpu_and_otherwise_warns():
    assert devices.promised(job_spec(CLAIM), 0, {VISIBLE: "0"}) == "gpu"
    assert "see no NVIDIA or AMD GPU" in devices.allocate(job_spec(CLAIM), 0, {}, Hardware()).warning


def test_gkes_driver_goes_last_on_the_paths_and_only_once(tmp_path):
    assert nvidia.missing_paths({}, str(tmp_path)) == {}
    (tmp_path / "lib64").mkdir()
    (tmp_path / "lib64/libcuda.so.1").touch()
    paths = nvidia.missing_paths({"PATH": "/bin"}, str(tmp_path))
    assert paths == {"LD_LIBRARY_PATH": f"{tmp_path}/lib64", "PATH": f"/bin:{tmp_path}/bin"}
    assert nvidia.missing_paths(paths, str(tmp_path)) == {}


@pytest.mark.parametrize(("topology", "hosts", "chips"), [("1x1x1", 1, 1), ("2x2x1", 1, 4), ("4x4x8", 32, 4)])
def test_v7x_slices(topology, hosts, chips):
    plan = plans.plan(framework="jax", tpu={"type": "v7x", "topology": topology})
    spec = accelerators.spec(plan, plan.pools[0], "run")
    assert (plan.size, spec["containers"][0]["resources"]["limits"]) == (hosts, {"google.com/tpu": str(chips)})
    assert spec["nodeSelector"]["cloud.google.com/gke-tpu-accelerator"] == "tpu7x"


@pytest.mark.parametrize("framework", ["pytorch", "tensorflow"])
def test_only_jax_spans_tpu_hosts(framework):
    assert Manifests(*placed(plans.plan(framework=framework, tpu={"type": "v6e", "topology": "2x2"})), "ab12").jobs()
    for tpu in ({"topology": "4x4"}, {"topology": "2x2", "num_slices": 2}):
        with pytest.raises(ConfigError, match=f'{framework} cannot train on them.*framework to "jax"'):
            Manifests(*placed(plans.plan(framework=framework, tpu={"type": "v6e", **tpu})), "ab12")


@pytest.mark.parametrize(("framework", "runtime"), [("pytorch", "torch_xla"), ("tensorflow", "libtpu")])
def test_a_framework_without_its_tpu_runtime_sees_no_tpu(framework, runtime, tmp_path, monkeypatch):
    assert _frameworks.load(framework).count_accelerators("tpu") == 0
    (tmp_path / f"{runtime}.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert _frameworks.load(framework).count_accelerators("tpu") is None
