"""Inputs that the pods do not mount."""

import json
from pathlib import Path

import pytest

from tests.support import direct, records, steps
from tfx_k8s_trainer import BulkInferrer, TrainingError

MODULE = """
import json, pathlib

def run_fn(fn_args):
    read = [pathlib.Path(path).read_text() for path in (fn_args.schema_path, f"{fn_args.base_model}/weights")]
    pathlib.Path(fn_args.serving_model_dir).write_text(json.dumps([*read, fn_args.hyperparameters]))

def predict_fn(model_dir):
    return lambda batch: batch["id"]
"""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def span(folder):
    for split in ("train", "eval"):
        (folder / f"Split-{split}").mkdir(parents=True)
        records.write(folder / f"Split-{split}/rows", [{"id": [1]}])
    return direct.artifact("Examples", folder, split_names='["train", "eval"]')


def test_small_inputs_are_sent_and_a_span_or_a_model_out_of_sight_ends_the_step(cluster, namespace, tmp_path):
    args = {**namespace.args, "image": cluster.lean_image, "framework": "jax", "num_workers": 2}
    module = str(write(tmp_path / "code/module.py", MODULE))
    write(tmp_path / "base/Format-Serving/weights", "the weights")
    inputs = {
        "examples": [span(namespace.root / "span-1")],
        "schema": [direct.artifact("Schema", write(tmp_path / "schema/schema.pbtxt", "the schema").parent)],
        "base_model": [direct.artifact("Model", tmp_path / "base")],
        "hyperparameters": [direct.artifact("HyperParameters", write(tmp_path / "best/a", '{"rate": 1}').parent)],
    }
    model, _ = direct.do(namespace.root / "sent", args, inputs=inputs, module_file=module)
    assert json.loads(Path(model.uri, "Format-Serving").read_text()) == ["the schema", "the weights", {"rate": 1}]

    two_spans = {**inputs, "examples": [*inputs["examples"], span(tmp_path / "span-2")]}
    with pytest.raises(TrainingError, match=rf"(?s)cannot see all of the input {tmp_path}/span-2/Split-train.*volumes"):
        direct.do(namespace.root / "unseen", args, inputs=two_spans, module_file=module)
    assert not list(namespace.root.glob("unseen/Trainer/runs/*/attempt-*/logs/*"))

    given = {"examples": inputs["examples"], "model": inputs["base_model"]}
    with pytest.raises(TrainingError, match=rf"cannot see all of the input {tmp_path}/base/Format-Serving"):
        steps.do(BulkInferrer, namespace.root / "unseen", given, module_file=module, training_args=args)
    namespace.assert_empty()
