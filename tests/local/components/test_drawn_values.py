"""Drawn files of every type through the BulkInferrer and the Evaluator: each value is the stored one, or is refused."""

import collections
import gzip
import json
import os
from pathlib import Path
from unittest import mock

import pytest
import tensorflow_model_analysis as tfma

from tests.support import drawn_data, steps
from tests.support.by_protobuf import by_protobuf
from tests.support.direct import artifact
from tfx_k8s_trainer import BulkInferrer, Evaluator
from tfx_k8s_trainer._protocol.causes import TaskError
from tfx_k8s_trainer._runtime.tasks.prediction import Request, job
from tfx_k8s_trainer.worker._context import CONTEXT_VARIABLE
from tfx_k8s_trainer.worker._data.formats import tfrecord

LOCAL = {"backend": "local", "framework": "jax"}
MODULE = "def predict_fn(model_dir):\n    return lambda batch: batch['id'] % 2"


def written(folder):
    content = b"".join(gzip.decompress(path.read_bytes()) for path in sorted(Path(folder).glob("Split-eval/*")))
    return [by_protobuf(bytes(it)) for it in tfrecord.records("", content, tfrecord._count(content)[0], 0)]


def as_list(stored):
    """As a tf.Example has it. A missing float within a list is NaN, and NaN is spelt out so that it equals itself."""
    items = stored if isinstance(stored, list) else [] if stored is None else [stored]
    return ["NaN" if item is None or item != item else item for item in items]


def is_no_binary(value):
    return not isinstance(value, bytes) or value.decode(errors="replace").encode() == value


def assert_copied(drawn, names, rows):
    assert [row["id"] for row in rows] == [[number] for number in range(len(rows))]
    for name in names:  # Python compares integers, floats and decimals exactly
        assert [as_list(row.get(name)) for row in rows] == list(map(as_list, drawn.stored[name])), name


def copy_one_by_one(drawn, folder):
    """Runs the workers' task on each feature by itself. Returns those that it copies."""
    copied = []
    for name in drawn.stored:
        output = folder / f"output-{name}"
        place = {"rank": 0, "world_size": 1, "local_rank": 0, "attempt": 1, "checkpoint_dir": ""}
        request = Request({"eval": [drawn.folder]}, "", 5, features=["id"], columns=["id", name])
        try:
            with mock.patch.dict(os.environ, {CONTEXT_VARIABLE: json.dumps({**place, "output_dir": str(output)})}):
                job.run(request, lambda _: lambda batch: batch["id"], str(folder / f"shards-{name}"))
        except TaskError as error:  # a tf.Example has fewer types than a batch
            text = f"{error} {error.failure.cure}"
            assert any(reason in text for reason in ("32-bit floats", "lists of lists", "int64")), text
            drawn.tame.discard(name)
            drawn.check_refusal(name, text)
        except ValueError as error:
            drawn.check_refusal(name, error)
        else:
            assert_copied(drawn, [name], written(output))
            copied.append(name)
    return copied


@pytest.mark.parametrize("first_seed", [0, 20, 40])
def test_each_column_is_copied_exactly_or_refused_by_name(tmp_path, first_seed):
    copied = 0
    tried = 0
    for seed in range(first_seed, first_seed + 20):
        drawn = drawn_data.draw(seed, tmp_path / str(seed) / "rows")
        copied += len(copy_one_by_one(drawn, tmp_path / str(seed)))
        tried += len(drawn.stored)
    assert tried / 2 < copied < tried


@pytest.mark.parametrize("seed", range(6))
def test_the_components_copy_those_columns_and_slice_by_their_stored_values(tmp_path, seed):
    drawn = drawn_data.draw(seed, tmp_path / "examples/Split-eval")
    names = copy_one_by_one(drawn, tmp_path / "tries")
    (tmp_path / "code").mkdir()
    (tmp_path / "code/module.py").write_text(MODULE)
    (tmp_path / "model/Format-Serving").mkdir(parents=True)
    inputs = {
        "examples": [artifact("Examples", tmp_path / "examples", split_names='["eval"]')],
        "model": [artifact("Model", tmp_path / "model")],
    }
    common = {"module_file": str(tmp_path / "code/module.py"), "training_args": LOCAL, "features": ["id"]}

    made = steps.do(BulkInferrer, tmp_path, inputs, columns=["id", *names], **common)
    assert_copied(drawn, names, written(made["output_examples"].uri))

    # TensorFlow Model Analysis refuses, by its column's name, a slice of bytes that are not text.
    names = [name for name in names if all(is_no_binary(it) for row in drawn.stored[name] for it in as_list(row))]
    config = tfma.EvalConfig(
        model_specs=[tfma.ModelSpec(label_key="id")],
        slicing_specs=[tfma.SlicingSpec(feature_keys=[name]) for name in ("id", *names)],
        metrics_specs=[tfma.MetricsSpec(metrics=[tfma.MetricConfig(class_name="MeanLabel")])],
    )
    made = steps.do(Evaluator, tmp_path, inputs, eval_config=config, **common)
    found = {}
    for each in tfma.load_metrics(made["evaluation"].uri):
        (key,) = each.slice_key.single_slice_keys
        (value,) = as_list(getattr(key, key.WhichOneof("kind")))
        means = [it.value.double_value.value for it in each.metric_keys_and_values if it.key.name == "mean_label"]
        assert (key.column, value) not in found
        (found[key.column, value],) = means
    labels = collections.defaultdict(list)
    for name in names:
        for number, stored in enumerate(drawn.stored[name]):
            labels["id", number] = [number]
            for value in set(as_list(stored)):
                labels[name, value].append(number)
    assert found == pytest.approx({key: sum(ids) / len(ids) for key, ids in labels.items()})
