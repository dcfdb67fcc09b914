"""Compiled pipelines, run step by step as real pods. No pipeline server takes part: see tests/support/kubeflow."""

import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest
from tfx import v1 as tfx

from pipelines import kubeflow as taxi_on_kubeflow
from tests.support.kubeflow.pods import ACCOUNT, Pods
from tests.support.kubeflow.servers import OpenSource, Step, Vertex
from tests.support.prepared import SPLIT_NAMES
from tests.support.waiting import wait_for
from tfx_k8s_trainer import Trainer
from tfx_k8s_trainer.kubeflow import compile_pipeline

OURS = "app.kubernetes.io/managed-by=tfx-k8s-trainer"
WAITS_FOR_A_FILE = """
import os, pathlib, time
from tfx_k8s_trainer import worker

def run_fn(fn_args):
    checkpoint = pathlib.Path(worker.context().checkpoint_dir, f"started-{worker.context().rank}")
    with checkpoint.open("a") as starts:
        starts.write("x")
    while not checkpoint.with_name("finish").exists():
        time.sleep(0.1)
    worker.report(loss=0.25)
    os.makedirs(fn_args.serving_model_dir, exist_ok=True)
    pathlib.Path(fn_args.serving_model_dir, "saved_model.pb").write_text(os.environ["STORE_KEY"])
"""


@pytest.fixture
def pods(namespace):
    namespace.claim("ml")
    return Pods(namespace)


def start_after_transform(server, prepared):
    """Under Vertex AI the steps up to there run none of our code, so their outputs are copied in."""
    outputs = {
        "CsvExampleGen": ["examples"],
        "Transform": ["transformed_examples", "transform_graph"],
    }
    for name in ("CsvExampleGen", "StatisticsGen", "SchemaGen", "Transform"):
        step = server.prepare(name)
        for key in outputs.get(name, []):
            (artifact,) = step.message["outputs"]["artifacts"][key]["artifacts"]
            shutil.copytree(getattr(prepared, key), artifact["uri"], dirs_exist_ok=True)
            if key.endswith("examples"):
                artifact["metadata"] = {"split_names": SPLIT_NAMES}
        server.record(step, {})
        del server.tasks[name]


@pytest.mark.timeout(1800)
def test_the_taxi_pipeline_runs_to_its_pusher_in_both_modes(cluster, our_taxi, namespace, pods, tmp_path):
    image, claims, data = cluster.pipeline_image, {str(namespace.root): "ml"}, namespace.root / "data"

    def taxi(folder):
        pipeline = taxi_on_kubeflow.create_pipeline(str(namespace.root / folder), data=str(data), steps=150)
        return pipeline, tmp_path / folder

    taxi_on_kubeflow.copy_trips(str(data))
    (data / "data.csv").write_text("".join((data / "data.csv").read_text().splitlines(keepends=True)[::5]))
    compile_pipeline(*taxi("open-source"), image=image, claims=claims)
    compile_pipeline(*taxi("vertex"), image=image, target="vertex", spec_version="2.0")
    mount = {"pvcMount": [{"constant": "ml", "mountPath": str(namespace.root)}]}
    servers = {"open-source": OpenSource(tmp_path / "open-source"), "vertex": Vertex(tmp_path / "vertex", mount)}
    start_after_transform(servers["vertex"], our_taxi)

    with ThreadPoolExecutor() as pool:  # one test, so that each mode has a core
        list(pool.map(pods.run_pipeline, servers.values()))

    created = [event["involvedObject"] for event in namespace.get("events") if event["reason"] == "SuccessfulCreate"]
    assert list(Counter(job["name"] for job in created).values()) == [2, 2]  # two Jobs, of two pods each
    for folder, server in servers.items():
        facts = server.metadata("Trainer", "model")
        assert (facts["num_workers"], facts["attempts"], facts["framework"]) == (2, 1, "tensorflow")
        assert facts["image"] == image
        assert any(name.startswith("metric.") for name in facts)
        assert server.metadata("Evaluator", "blessing")["blessed"] == 1
        assert server.metadata("Pusher", "pushed_model")["pushed"] == 1
        assert list((namespace.root / folder / "serving").glob("*/saved_model.pb"))
    namespace.assert_empty()


@dataclass
class Training:
    server: OpenSource
    step: Step
    pod: str
    checkpoints: Path

    def let_finish(self):
        (self.checkpoints / "finish").touch()

    def starts_of_each_rank(self):
        return [len(path.read_text()) for path in self.checkpoints.glob("started-*")]


@pytest.fixture
def train(cluster, namespace, pods, tmp_path):
    """Starts a Trainer step, and returns once both of its workers are inside run_fn."""

    def start(orphan_timeout):
        namespace.kubectl("create", "secret", "generic", "store", "--from-literal=key=from-the-secret")
        (tmp_path / "waits.py").write_text(WAITS_FOR_A_FILE)
        source = tfx.components.CsvExampleGen(input_base="never-read")
        workers = tfx.dsl.experimental.RuntimeParameter("workers", int, 1)
        trainer = Trainer(
            examples=source.outputs["examples"],
            module_file=str(tmp_path / "waits.py"),
            training_args={"num_workers": workers, "orphan_timeout": orphan_timeout},
        )
        compile_pipeline(
            tfx.dsl.Pipeline("waits", str(namespace.root / "pipeline"), components=[source, trainer]),
            tmp_path / "waits.yaml",
            image=cluster.pipeline_image,
            claims={str(namespace.root): "ml"},
            kubernetes={
                "imagePullSecret": [{"secretName": "registry"}],
                "podMetadata": {"annotations": {"gke-gcsfuse/volumes": "true"}},
                "secretAsEnv": [{"secretName": "store", "keyToEnv": [{"secretKey": "key", "envVar": "STORE_KEY"}]}],
            },
        )
        server = OpenSource(tmp_path / "waits.yaml", workers=2)
        (namespace.root / "examples").mkdir()  # run_fn reads none, but the workers must see the artifact
        examples = {"tfx_uri": str(namespace.root / "examples"), "split_names": '["train", "eval"]'}
        server.record(server.prepare(source.id), {"artifacts": {"examples": {"artifacts": [{"metadata": examples}]}}})
        step = server.prepare("Trainer")
        pod = pods.start(server, step)

        def both_started():
            assert pods.phase(pod) in ("Pending", "Running"), pods.log(pod)[-8000:]
            return len(list(namespace.root.rglob("started-*"))) == 2

        wait_for(both_started, "both workers to enter run_fn", timeout=400)
        assert len(namespace.get("pods", OURS)) == 2
        return Training(server, step, pod, next(namespace.root.rglob("started-0")).parent)

    return start


# An hour's orphan_timeout shows that it is not the deadline that cleans up.
@pytest.mark.parametrize(("end", "orphan_timeout"), [(Pods.terminate, "1h"), (Pods.kill_step, 10)])
def test_a_step_that_is_ended_leaves_nothing_though_its_pod_is_kept(namespace, pods, train, end, orphan_timeout):
    training = train(orphan_timeout)
    end(pods, training.pod)
    namespace.assert_empty(timeout=180)
    wait_for(lambda: pods.phase(training.pod) == "Failed", "the step to fail")


def test_a_deleted_step_takes_its_workers_along_and_its_retry_resumes(namespace, pods, train):
    training = train("1h")
    namespace.kubectl("delete", "pod", training.pod)
    namespace.assert_empty(timeout=180)
    training.let_finish()

    assert "resuming it from" in pods.finish(training.server, training.step, training.pod)
    assert training.starts_of_each_rank() == [2, 2]
    assert training.server.metadata("Trainer", "metrics")["attempts"] == 2
    namespace.assert_empty()


def test_the_retry_of_a_killed_step_adopts_its_workers_which_have_inherited_settings(cluster, namespace, pods, train):
    training = train("1h")
    for pod in namespace.get("pods", OURS):
        spec, (container,) = pod["spec"], pod["spec"]["containers"]
        assert (container["image"], spec["serviceAccountName"]) == (cluster.pipeline_image, ACCOUNT)
        assert spec["imagePullSecrets"] == [{"name": "registry"}]
        assert pod["metadata"]["annotations"]["gke-gcsfuse/volumes"] == "true"
        assert "envFrom" not in container
        assert not [variable for variable in container["env"] if variable["name"].startswith(("KFP_", "ARGO_"))]
        assert not {"/kfp-launcher", "/minio", "/.cache"} & {mount["mountPath"] for mount in container["volumeMounts"]}

    pods.kill_step(training.pod)
    wait_for(lambda: pods.phase(training.pod) == "Failed", "the step to fail")
    retry = pods.start(training.server, training.step)

    def owners():
        return [owner["name"] for job in namespace.get("jobs", OURS) for owner in job["metadata"]["ownerReferences"]]

    wait_for(lambda: owners() == [retry], "the retry to own the Job", timeout=400)
    namespace.kubectl("delete", "pod", training.pod)
    training.let_finish()
    pods.finish(training.server, training.step, retry)

    assert training.starts_of_each_rank() == [1, 1]
    (model,) = training.server.location("Trainer", "model").rglob("saved_model.pb")
    assert model.read_text() == "from-the-secret"
    metrics = training.server.metadata("Trainer", "metrics")
    assert (metrics["loss"], metrics["num_workers"]) == (0.25, 2)
    namespace.assert_empty()
