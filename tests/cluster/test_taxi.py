"""Whole TFX pipelines whose Trainer runs on pods."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from pipelines.taxi import EXAMPLES_FOLDER, MIN_ACCURACY
from tests.support import taxi


def run_pipeline(root, namespace, tmp_path, runner, example):
    """Returns the summary, and what was shown on the way."""
    (tmp_path / "site.yaml").write_text(yaml.safe_dump(taxi.arguments(namespace, root)))
    options = f"--runner {runner} --example {example} --backend kubernetes --workers 2 --steps 100".split()
    result = subprocess.run(
        [sys.executable, "-m", "pipelines.taxi", *options, "--root", root],
        env={**os.environ, "TFX_K8S_TRAINER_CONFIG": str(tmp_path / "site.yaml")},
        cwd=EXAMPLES_FOLDER.parent,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return dict(line.split(maxsplit=1) for line in result.stdout.strip().splitlines()), result.stderr


@pytest.mark.parametrize(("runner", "example"), [("local", "keras_fit"), ("beam", "keras3_loop")])
def test_the_taxi_model_is_trained_on_two_pods_blessed_and_pushed(cluster, namespace, tmp_path, runner, example):
    root = taxi.prepared_root(cluster.shared)
    summary, shown = run_pipeline(root, namespace, tmp_path, runner, example)
    assert summary["Blessed"] == "yes"
    assert Path(summary["Pushed"], "saved_model.pb").is_file()
    assert Path(summary["Report"]).is_file()
    assert float(summary["eval_accuracy"]) > MIN_ACCURACY
    assert "Running Evaluator" in shown
    assert len(shown.splitlines()) < 60, shown

    model = taxi.properties(taxi.latest(root, "Model"))
    assert (model["num_workers"], model["framework"], model["attempts"]) == (2, "tensorflow", 1)
    started = [event for event in namespace.get("events") if event["reason"] == "Started"]
    assert len({event["involvedObject"]["name"] for event in started}) == 2
    namespace.assert_empty()


def test_a_model_of_another_framework_is_pushed_without_the_evaluator(cluster, namespace, tmp_path):
    summary, shown = run_pipeline(taxi.prepared_root(cluster.shared), namespace, tmp_path, "local", "jax")
    assert "Running Evaluator" not in shown
    assert Path(summary["Pushed"], "params", "_METADATA").is_file()
    assert float(summary["eval_accuracy"]) > MIN_ACCURACY
    namespace.assert_empty()


def test_tfxs_own_taxi_module_runs_unchanged(cluster, namespace):
    import tensorflow as tf
    from tfx import v1 as tfx
    from tfx.dsl.components.base import executor_spec
    from tfx.examples.chicago_taxi_pipeline import taxi_utils_native_keras

    from tfx_k8s_trainer import executor as kubernetes_trainer_executor

    module_file = taxi_utils_native_keras.__file__
    root = taxi.prepared_root(cluster.shared)
    trips = tfx.components.CsvExampleGen(input_base=str(Path(module_file).parent / "data/simple"))
    statistics = tfx.components.StatisticsGen(examples=trips.outputs["examples"])
    schema = tfx.components.SchemaGen(statistics=statistics.outputs["statistics"], infer_feature_shape=True)
    transform = tfx.components.Transform(
        examples=trips.outputs["examples"],
        schema=schema.outputs["schema"],
        module_file=module_file,
        disable_statistics=True,
    ).with_id("TransformOfTfx")
    trainer = tfx.components.Trainer(
        module_file=module_file,
        custom_executor_spec=executor_spec.ExecutorClassSpec(kubernetes_trainer_executor.GenericExecutor),
        examples=transform.outputs["transformed_examples"],
        transform_graph=transform.outputs["transform_graph"],
        schema=schema.outputs["schema"],
        train_args=tfx.proto.TrainArgs(num_steps=20),
        eval_args=tfx.proto.EvalArgs(num_steps=5),
        custom_config={
            kubernetes_trainer_executor.TRAINING_ARGS_KEY: {"num_workers": 2, **taxi.arguments(namespace, root)}
        },
    )
    taxi.run(root, [trips, statistics, schema, transform, trainer])

    model = taxi.latest(root, "Model")
    assert taxi.properties(model)["num_workers"] == 2
    assert set(tf.saved_model.load(f"{model.uri}/Format-Serving").signatures) == {
        "serving_default",
        "transform_features",
    }
    assert list(Path(taxi.latest(root, "ModelRun").uri).glob("train/events.*"))
    namespace.assert_empty()
