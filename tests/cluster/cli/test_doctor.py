"""`doctor` against the test cluster: a healthy set-up, and the faults that it must find."""

import subprocess
import sys

import pytest

from tests.support import cli, pods
from tests.support.waiting import wait_for


@pytest.fixture
def words(cluster, namespace):
    def for_args(root=namespace.root / "new" / "root", **args):
        usual = {**namespace.args, "image": cluster.lean_image, "framework": "jax", "num_workers": 2}
        return ["doctor", *(["--pipeline-root", root] if root else []), *cli.settings(usual | args)]

    return for_args


def fault(words, *options):
    """The one check that fails, and what it says."""
    (found,) = [each for each in cli.data(*words, *options, status=1) if each["status"] == "failed"]
    return found["check"], found["message"]


def statuses(findings):
    return {each["check"]: each["status"] for each in findings}


def test_a_healthy_set_up_passes_under_the_role_alone(namespace, words, monkeypatch):
    cli.hold_only_the_role(namespace, monkeypatch)
    found = cli.data(*words(privileged=False, checkpoint_dir=str(namespace.root / "checkpoints")))
    passed = ["access", "permissions", "admission", "quota", "volumes", "probe", "image", "framework", "storage"]
    assert statuses(found) == dict.fromkeys(passed, "ok") | {"capacity": "skipped"}
    assert "may not list nodes" in str(found)
    assert list(namespace.root.iterdir()) == []
    namespace.assert_empty()


def test_faults_of_access(namespace, words, monkeypatch):
    assert "Namespace absent does not exist. Create it" in fault(words(namespace="absent"))[1]

    kubeconfig = namespace.service_account("reader", [rule for rule in cli.ROLE["rules"] if "jobs" not in str(rule)])
    monkeypatch.setenv("KUBECONFIG", str(kubeconfig))
    check, message = fault(words())
    assert check == "permissions"
    assert "may not: create jobs" in message
    assert "tfx-k8s-trainer rbac" in message
    assert "tfx-k8s-trainer rbac" in cli.error("list")

    kubeconfig.write_text(kubeconfig.read_text().replace('"token": "', '"token": "expired'))
    check, message = fault(words())
    assert check == "access"
    assert "Log in to it again" in message


def test_faults_that_need_no_pod(namespace, words):
    claim = {str(namespace.root): {"persistentVolumeClaim": {"claimName": "absent"}}}
    for broken, check, cause, cure in [
        (
            words(num_gpus_per_worker=8, gpu_resource="none.test/gpu"),
            "capacity",
            "too little none.test/gpu",
            "add nodes",
        ),
        (words(num_gpus_per_worker=1, gpu_type="nvidia-x"), "capacity", "without the label", "add nodes"),
        (words(root="/elsewhere"), "volumes", "not shared with the workers", "Mount its storage"),
        (words(volumes=claim), "volumes", '"absent" not found', "Create it"),
        (words(queue="gpus"), "queue", "no Kueue", "leave queue out"),
        (words(service_account="absent"), "admission", '"absent" not found', "change service_account"),
    ]:
        failed, message = fault(broken, "--no-probe")
        assert (failed, cause in message, cure in message) == (check, True, True), message
    assert statuses(cli.data(*words(cpus_per_worker=9999), "--no-probe", "--autoscaling"))["capacity"] == "warning"

    namespace.kubectl("label", "namespace", namespace.name, "pod-security.kubernetes.io/enforce=baseline")
    check, message = fault(words(root=None, volumes={}, privileged=True))
    assert check == "admission"
    assert "Leave privileged out" in message
    assert statuses(cli.data(*words(root=None, volumes={}), "--no-probe"))["admission"] == "ok"
    privileged_by_default = words(root=None, volumes={}, framework="tensorflow")
    assert statuses(cli.data(*privileged_by_default, "--no-probe"))["admission"] == "warning"
    assert namespace.get("jobs") == []


def test_a_quota_that_is_too_small_fails_and_one_in_use_warns(namespace, words):
    namespace.kubectl("create", "service", "clusterip", "other", "--tcp=80")
    pods.set_quota(namespace, services="2")
    check, message = fault(words(num_workers=3), "--no-probe")
    assert check == "quota"
    assert "needs 3 of services, and quota team allows 2" in message
    assert "warning  quota        The group would have to wait" in cli.invoke(*words(), "--no-probe").stdout


def test_an_image_that_is_absent_or_lacks_python(namespace, words):
    never = {"spec": {"containers": [{"name": "worker", "imagePullPolicy": "Never"}]}}
    check, message = fault(words(image="absent.invalid/image:1", pod_template=never))
    assert check == "image"
    assert "Check image" in message
    check, message = fault(words(env={"PATH": "/nowhere"}))
    assert check == "image"
    assert "needs python3" in message
    assert list(namespace.root.iterdir()) == []
    namespace.assert_empty()


def test_a_missing_framework_and_storage_that_only_looks_shared(namespace, words):
    private = {str(namespace.root): {"emptyDir": {}}}
    found = {each["check"]: each for each in cli.data(*words(framework="tensorflow", volumes=private), status=1)}
    assert [check for check, each in found.items() if each["status"] == "failed"] == ["framework", "storage"]
    assert "No module named 'tensorflow'). Install it" in found["framework"]["message"]
    assert f"cannot see the pipeline root at {namespace.root} " in found["storage"]["message"]


def test_storage_that_is_read_only(namespace, words):
    read_only = {"name": "root", "mountPath": str(namespace.root), "readOnly": True}
    template = {
        "spec": {
            "volumes": [{"name": "root", "hostPath": {"path": str(namespace.root)}}],
            "containers": [{"name": "worker", "volumeMounts": [read_only]}],
        }
    }
    check, message = fault(words(volumes={}, pod_template=template))
    assert check == "storage"
    assert "Read-only file system" in message


def test_a_bucket_as_the_root(cluster, words, store, monkeypatch):
    for name, value in {**store, "KUBECONFIG": str(cluster.state.node_kubeconfig)}.items():
        monkeypatch.setenv(name, value)
    command = [sys.executable, "-m", "tfx_k8s_trainer", *words(root="gs://ml/root", volumes={}, env=store)]
    doctor = cluster.popen(command, stdout=subprocess.PIPE)
    printed = doctor.communicate()[0].decode()
    assert doctor.returncode == 0, printed
    assert "The pod reads what this machine writes in gs://ml/root, and can write there." in printed


def test_without_sight_of_the_nodes_the_probe_finds_that_none_is_large_enough(namespace, words, monkeypatch):
    cli.hold_only_the_role(namespace, monkeypatch)
    check, message = fault(words(cpus_per_worker=9999))
    assert check == "probe"
    assert "Insufficient cpu" in message


def test_the_probe_holds_no_gpu_and_goes_when_doctor_is_killed(namespace, words):
    template = {"spec": {"containers": [{"name": "worker", "resources": {"limits": {"other.test/gpu": 1}}}]}}
    doctor = cli.spawn(*words(num_gpus_per_worker=8, pod_template=template), stdout=subprocess.DEVNULL)
    try:
        (pod,) = wait_for(lambda: namespace.get("pods"), "the probe pod", 120)
    finally:
        doctor.kill()
        doctor.wait()
    assert "gpu" not in str(pod["spec"]["containers"][0]["resources"])
    namespace.assert_empty(120)
    assert list(namespace.root.iterdir()) == []


def test_an_all_reduce_crosses_two_pods_under_the_role_and_with_no_storage(namespace, words, monkeypatch):
    cli.hold_only_the_role(namespace, monkeypatch)
    found = cli.data(*words(root=None, volumes={}, framework="pytorch", num_workers=3), "--no-probe", "--accelerators")
    assert [each["status"] for each in found[-4:]] == ["ok", "skipped", "skipped", "ok"]
    assert found[-1]["message"].endswith("GB/s, across 2 workers.")
    namespace.assert_empty()
