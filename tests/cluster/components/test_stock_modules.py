"""The README's snippet with TFX's own modules, unedited, followed by TFX's own Evaluator and Pusher."""

import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import tensorflow_model_analysis as tfma
from tensorflow.python.saved_model import loader_impl
from tfx import v1 as tfx
from tfx.components import Trainer
from tfx.dsl.components.base.executor_spec import ExecutorClassSpec

from tests.support import taxi
from tfx_k8s_trainer import executor

FIT_LINE = re.compile(r"fit: rank (\d+) of (\d+) trained on (\d+) of (\d+) rows; weights (\S+)")


@dataclass(frozen=True)
class StockModule:
    name: str
    data_fixture: str
    label: str
    batch_size: int
    steps: int
    metric: str
    threshold: float  # more than a model that has learnt nothing scores


TAXI = StockModule(
    name="tfx.examples.chicago_taxi_pipeline.taxi_utils_native_keras",
    data_fixture="stock_taxi",
    label="tips_xf",
    batch_size=40,
    steps=300,
    metric="AUC",
    threshold=0.75,
)
PENGUIN = StockModule(
    name="tfx.examples.penguin.penguin_utils_keras",
    data_fixture="stock_penguin",
    label="species_xf",
    batch_size=20,
    steps=100,
    metric="SparseCategoricalAccuracy",
    threshold=0.6,
)


def eval_config(module):
    model = tfma.ModelSpec(
        signature_name="serving_default",
        label_key=module.label,
        preprocessing_function_names=["transform_features"],
    )
    threshold = tfma.MetricThreshold(value_threshold={"lower_bound": {"value": module.threshold}})
    metric = tfma.MetricConfig(class_name=module.metric, threshold=threshold)
    return tfma.EvalConfig(model_specs=[model], metrics_specs=[tfma.MetricsSpec(metrics=[metric])])


def train_evaluate_and_push(root, module, data, training_args):
    raw = data.importer("examples")
    transformed = data.importer("transformed_examples")
    graph = data.importer("transform_graph")
    schema = data.importer("schema")
    trainer = Trainer(
        module_file=importlib.util.find_spec(module.name).origin,
        examples=transformed.outputs["result"],
        transform_graph=graph.outputs["result"],
        schema=schema.outputs["result"],
        train_args=tfx.proto.TrainArgs(num_steps=module.steps),
        eval_args=tfx.proto.EvalArgs(num_steps=5),
        custom_executor_spec=ExecutorClassSpec(executor.GenericExecutor),
        custom_config={executor.TRAINING_ARGS_KEY: training_args},
    )
    evaluator = tfx.components.Evaluator(
        examples=raw.outputs["result"],
        model=trainer.outputs["model"],
        eval_config=eval_config(module),
    )
    pusher = tfx.components.Pusher(
        model=trainer.outputs["model"],
        model_blessing=evaluator.outputs["blessing"],
        push_destination=tfx.proto.PushDestination(filesystem={"base_directory": str(root / "serving")}),
    )
    taxi.run(root, [raw, transformed, graph, schema, trainer, evaluator, pusher])


def assert_trained_one_model_together(model_run, pods, expected_rows):
    shares = []
    checksums = set()
    for rank in range(pods):
        log = (model_run / f"attempt-1/logs/rank-{rank}.log").read_text()
        lines = FIT_LINE.findall(log)
        assert len(lines) == 1, log
        said_rank, ranks, rows, total, checksum = lines[0]
        assert (int(said_rank), int(ranks), int(total)) == (rank, pods, expected_rows)
        shares.append(int(rows))
        checksums.add(checksum)
    assert min(shares) > 0
    assert sum(shares) == expected_rows
    assert len(checksums) == 1


@pytest.mark.parametrize("pods", [2, 3])
@pytest.mark.parametrize("module", [PENGUIN, TAXI], ids=["penguin", "taxi"])
def test_a_stock_module_trains_one_model_that_is_blessed_and_pushed(namespace, request, module, pods):
    root = namespace.root
    data = request.getfixturevalue(module.data_fixture)
    train_evaluate_and_push(root, module, data, {**taxi.arguments(namespace, data.root), "num_workers": pods})

    assert taxi.properties(taxi.latest(root, "ModelBlessing"))["blessed"] == 1
    pushed = taxi.properties(taxi.latest(root, "PushedModel"))
    assert pushed["pushed"] == 1
    (saved_graph,) = loader_impl.parse_saved_model(pushed["pushed_destination"]).meta_graphs
    signatures = {name for name in saved_graph.signature_def if not name.startswith("__")}
    assert signatures == {"serving_default", "transform_features"}
    model_run = Path(taxi.latest(root, "ModelRun").uri)
    assert list(model_run.glob("train/events.*"))
    namespace.assert_empty()

    model = taxi.properties(taxi.latest(root, "Model"))
    assert model["num_workers"] == pods
    assert model["attempts"] == 1
    assert model["metric.loss"] > 0
    assert model["metric.val_loss"] > 0
    assert_trained_one_model_together(model_run, pods, module.steps * module.batch_size)
