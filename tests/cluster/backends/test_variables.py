"""What a pod's variables give away: in its Job, in the logs, in the record and in the report."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import tfx_k8s_trainer
from tests.support import cli, pods
from tests.support.waiting import wait_for


def test_values_reach_their_containers_and_only_secrets_are_masked(cluster, namespace, monkeypatch, caplog):
    seen = namespace.root / "seen"
    seen.mkdir()
    seen.chmod(0o777)

    def train(folder):
        print(dict(os.environ))
        shutil.copyfile("/proc/self/environ", f"{folder}/worker")
        while not os.path.exists(f"{folder}/go"):
            time.sleep(0.1)
        raise ValueError(f"{os.environ['UNTELLING']} {os.environ['PGPASSWORD']} {os.environ['KERAS_BACKEND']}_text")

    namespace.kubectl("create", "secret", "generic", "keys", "--from-literal=UNTELLING=hush-from-a-secret")
    env = {
        "PGPASSWORD": "hush-$$-$(HOME)",
        "OPENAI_KEY": "hush-openai",
        "PIP_INDEX_URL": "https://me:hush-index@example.com/simple",
        "KERAS_BACKEND": "tensorflow",
        "COLOUR": "plain-blue",
    }
    derived = {"name": "DATABASE", "value": "db://me:hush-db@$(COLOUR)/$$(COLOUR)/$(UNTELLING)"}
    template = pods.in_worker(env=[derived], envFrom=[{"secretRef": {"name": "keys"}}])
    init = {
        "name": "it",
        "image": cluster.lean_image,
        "command": ["sh", "-c", "echo $(FIRST) $FIRST > /seen/init"],
        "env": [{"name": "FIRST", "value": "hush-init"}],
        "volumeMounts": [{"name": "seen", "mountPath": "/seen"}],
    }
    template["spec"] |= {"initContainers": [init], "volumes": [{"name": "seen", "hostPath": {"path": str(seen)}}]}
    args = {**namespace.args, "image": cluster.lean_image, "framework": "jax", "env": env, "pod_template": template}
    cli.hold_only_the_role(namespace, monkeypatch)
    with ThreadPoolExecutor() as threads:
        running = threads.submit(
            tfx_k8s_trainer.run, train, str(seen), root=namespace.root / "root", training_args=args
        )
        try:
            wait_for(lambda: (seen / "worker").exists() or running.done(), "the worker", 120)
            objects = namespace.kubectl("get", "jobs,pods,services,events", "--output=json")
        finally:
            (seen / "go").touch()
    with pytest.raises(tfx_k8s_trainer.TrainingError, match=r"ValueError: \*\*\* \*\*\* tensorflow_text") as error:
        running.result()

    received = dict(entry.split("=", 1) for entry in (seen / "worker").read_text().split("\0") if entry)
    assert env.items() <= received.items()
    assert received["DATABASE"] == "db://me:hush-db@plain-blue/$(COLOUR)/hush-from-a-secret"
    assert (seen / "init").read_text() == "hush-init hush-init\n"
    assert "PGPASSWORD" in objects
    assert "hush" not in objects
    assert "plain-blue" not in objects
    stored = {path.name: path.read_bytes() for path in (namespace.root / "root").rglob("*") if path.is_file()}
    assert {"run.json", "report.html"} <= stored.keys()
    assert b"'COLOUR': 'plain-blue'" in stored["rank-0.log"]
    assert [name for name, content in stored.items() if b"hush" in content] == []
    assert "hush" not in caplog.text + str(error.value)
    namespace.assert_empty()
