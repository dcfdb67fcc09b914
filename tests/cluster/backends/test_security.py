"""Locked-down namespaces, the shipped Role, users and secrets."""

import copy
import os
import shutil
from pathlib import Path

import pytest

from tests.support import cli, pods
from tests.support.training import TIMEOUT_SECONDS, Training
from tests.support.waiting import wait_for
from tfx_k8s_trainer import ConfigError

DEPLOY = Path(__file__).parents[3] / "deploy"
RULES = cli.ROLE["rules"]


def security_of(namespace):
    return pods.worker_pod(namespace, 1)["spec"]["containers"][0]["securityContext"]


def test_a_restricted_namespace_and_the_shipped_role_are_enough(namespace, monkeypatch, caplog):
    volumes = namespace.claim("ml")
    pods.enforce(namespace, "restricted")
    namespace.kubectl("apply", f"--filename={DEPLOY / 'network-policy.yaml'}")
    monkeypatch.setenv("KUBECONFIG", str(namespace.service_account("pipeline", RULES)))
    args = {"image": namespace.args["image"], "volumes": volumes, "num_workers": 2, "max_restarts": 1}
    training = Training(namespace.root, args).start()
    assert training.started(1)["uid"] != 0
    training.order(1, "assert not os.path.exists('/var/run/secrets/kubernetes.io'); os._exit(3)").started(1, attempt=2)
    training.finish().result()
    assert "exited with code 3" in training.record()["attempts"][0]["cause"]
    assert caplog.text.count("does not admit privileged pods") == 1
    assert "[rank 1] rank 1 starts" in caplog.text
    assert training.properties()["image_digest"].startswith("sha256:")
    namespace.assert_empty()


def test_each_missing_permission_is_reported_before_anything_is_made(namespace, monkeypatch):
    training = Training.on(namespace)
    monkeypatch.setenv("KUBECONFIG", str(namespace.service_account("pipeline", RULES)))
    role = namespace.get("role/pipeline")[0]
    role["metadata"] = {"name": "pipeline"}
    for index, rule in enumerate(RULES):
        for verb in rule["verbs"]:
            rules = copy.deepcopy(RULES)
            rules[index]["verbs"].remove(verb)
            namespace.apply({**role, "rules": [each for each in rules if each["verbs"]]})
            with pytest.raises(ConfigError, match=rf"may not: {verb} {rule['resources'][0]}\. "):
                training.run()
    namespace.apply({**role, "rules": RULES[2:]})
    with pytest.raises(ConfigError, match=r"create jobs, .*patch jobs, .*deletecollection pods\."):
        training.run()
    assert namespace.get("jobs,pods,services,secrets") == []


def test_workers_are_privileged_unless_admission_forbids_it(namespace):
    training = Training.on(namespace, volumes=namespace.claim("ml")).start()
    assert security_of(namespace) == {"privileged": True}
    training.finish().result()
    namespace.assert_empty()

    pods.enforce(namespace, "baseline")
    demanding = Training(namespace.root, {**training.args, "privileged": True}).start()
    assert "Leave privileged out, or set it to false" in demanding.error(ConfigError)
    yielding = Training(namespace.root, training.args).start()
    assert security_of(namespace) == {"privileged": False}
    assert yielding.started(0)["uid"] == 0, "the image's own user, as baseline allows"
    yielding.finish().result()
    namespace.assert_empty()


def test_a_driver_that_is_not_root_gets_the_files_of_root_workers(namespace, monkeypatch):
    if os.geteuid():
        pytest.skip("changing user needs root")
    user = 4321
    training = Training.on(namespace).finish()
    training.order(
        0,
        """
        os.umask(0o077)
        os.makedirs(fn_args.model_run_dir + "/private")
        open(fn_args.model_run_dir + "/private/notes", "w").write("kept")
        """,
    )
    monkeypatch.setenv("KUBECONFIG", str(shutil.copy(namespace.kubeconfig, training.root)))
    for path in (training.root, *training.root.rglob("*")):
        os.chown(path, user, user)
    training.spawn(uid=user).join(TIMEOUT_SECONDS)
    assert not (training.control / "error").exists(), (training.control / "error").read_text()
    (model_run,) = training.artifacts("ModelRun")
    files = [Path(training.model().uri, "Format-Serving", "model.json"), Path(model_run.uri, "private", "notes")]
    assert [path.stat().st_uid for path in files] == [user, user]
    namespace.assert_empty()


def test_secrets_reach_the_worker_and_nothing_else(namespace, tmp_path, monkeypatch, caplog):
    secrets = {"FROM_SECRET": "s3cr3t-from-cluster", "WANDB_API_KEY": "s3cr3t-from-site"}
    namespace.kubectl("create", "secret", "generic", "keys", f"--from-literal=key={secrets['FROM_SECRET']}")
    (tmp_path / "site.yaml").write_text(f"env:\n  WANDB_API_KEY: {secrets['WANDB_API_KEY']}\n")
    monkeypatch.setenv("TFX_K8S_TRAINER_CONFIG", str(tmp_path / "site.yaml"))
    reference = {"valueFrom": {"secretKeyRef": {"name": "keys", "key": "key"}}}
    training = Training.on(namespace, env={"FROM_SECRET": reference}).start()
    assert secrets.items() <= training.started(1)["env"].items()
    training.order(
        1, "print(dict(os.environ)); raise ValueError(os.environ['FROM_SECRET'] + os.environ['WANDB_API_KEY'])"
    )
    error = training.error()
    assert "ValueError: ******" in error
    stored = [path for path in training.root.rglob("*") if path.is_file() and training.control not in path.parents]
    assert {"metadata.db", "run.json", "rank-1.log", "report.html"} <= {path.name for path in stored}
    assert [path for path in stored if b"s3cr3t" in path.read_bytes()] == []
    assert "s3cr3t" not in error + caplog.text
    wait_for(lambda: len(namespace.get("secrets")) == 1, "only the user's Secret to remain")
