"""What reaches the metrics and the graph from files other than plain tf.Examples: doubles, and sequences."""

import gzip
import sys
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
import tensorflow_model_analysis as tfma
from apache_beam.internal import pickler
from google.protobuf import text_format
from pyarrow import parquet
from tfx import v1 as tfx

from tests.support import records, steps, taxi
from tests.support.direct import artifact
from tfx_k8s_trainer import Evaluator, TrainingError
from tfx_k8s_trainer._runtime.tasks.prediction import BITS_SUFFIX
from tfx_k8s_trainer._tfx import doubles, stages, transforming

LOCAL = {"backend": "local", "framework": "jax"}
MODULE = "def predict_fn(model_dir):\n    return lambda batch: {'id': batch['id'] * 1.0, 'chance': batch['id'] / 64}"
IDS = np.arange(40)
PRICES = 20260003.0 + IDS / 10
WEIGHTS = 0.1 + IDS / 3
SOLD = (IDS >= 20).astype(np.float64)
RATES = [[0.1, 0.3, None][number % 3] for number in IDS]
CONFIG = """
model_specs { name: "a" label_key: "price" example_weight_key: "weight" prediction_key: "id" }
model_specs { name: "b" label_key: "sold" example_weight_key: "weight" prediction_key: "chance" }
slicing_specs {}
slicing_specs { feature_keys: "rate" }
metrics_specs {
  metrics { class_name: "MeanLabel" }
  metrics { class_name: "MeanPrediction" }
  metrics { class_name: "MeanAbsoluteError" }
}
metrics_specs {
  model_names: "b"
  metrics { class_name: "RootMeanSquaredError" }
  metrics { class_name: "BinaryAccuracy" }
  metrics { class_name: "AUC" }
  metrics { class_name: "CalibrationPlot" }
  metrics { class_name: "BinaryCrossentropy" }
}
"""


def evaluate(folder, config):
    (folder / "rows/Split-eval").mkdir(parents=True)
    table = pa.table({"id": IDS, "price": PRICES, "weight": WEIGHTS, "sold": SOLD, "rate": RATES})
    parquet.write_table(table, folder / "rows/Split-eval/rows")
    (folder / "code").mkdir()
    (folder / "code/module.py").write_text(MODULE)
    (folder / "model/Format-Serving").mkdir(parents=True)
    inputs = {
        "examples": [artifact("Examples", folder / "rows", split_names='["eval"]')],
        "model": [artifact("Model", folder / "model")],
    }
    made = steps.do(
        Evaluator,
        folder,
        inputs,
        eval_config=text_format.Parse(config, tfma.EvalConfig()),
        module_file=str(folder / "code/module.py"),
        training_args=LOCAL,
        features=["id"],
    )
    found = {}
    for each in tfma.load_metrics(made["evaluation"].uri):
        keys = each.slice_key.single_slice_keys
        name = "".join(str(np.float32(it.float_value)) for it in keys)
        for pair in each.metric_keys_and_values:
            found[name, pair.key.model_name, pair.key.name] = pair.value.double_value.value
    return found


def test_labels_weights_and_slices_that_are_doubles_reach_the_metrics_as_they_are_stored(tmp_path):
    found = evaluate(tmp_path, CONFIG)
    slices = {"": IDS, "0.1": IDS[::3], "0.3": IDS[1::3]}
    assert {name for name, _, _ in found} == slices.keys()
    for name, ids in slices.items():
        mean_price = np.average(PRICES[ids], weights=WEIGHTS[ids])
        assert found[name, "a", "mean_label"] == pytest.approx(mean_price, rel=1e-13)
        assert found[name, "a", "mean_prediction"] == pytest.approx(np.average(ids, weights=WEIGHTS[ids]), rel=1e-13)
        squares = np.square(SOLD[ids] - ids / 64)
        expected = {
            "root_mean_squared_error": np.sqrt(np.average(squares, weights=WEIGHTS[ids])),
            "binary_accuracy": np.average((ids > 32) == SOLD[ids], weights=WEIGHTS[ids]),
            "auc": 1,
        }
        assert {metric: found[name, "b", metric] for metric in expected} == pytest.approx(expected)


def test_a_slice_that_would_be_named_by_another_number_is_refused(tmp_path):
    with pytest.raises(TrainingError, match=r"cannot slice by 20260003.0, the 'price' of row 1 of .*rows"):
        evaluate(tmp_path, CONFIG.replace('"rate"', '"price"'))


def test_doubles_are_restored_beside_the_narrower_floats_that_other_files_have():
    config = tfma.EvalConfig(model_specs=[tfma.ModelSpec(label_key="y")])
    pickled = pickler.dumps(doubles.custom_extractors(eval_config=config)[0].ptransform.fn)
    with mock.patch.dict(sys.modules, {name: None for name in sys.modules if name.startswith("tfx_k8s_trainer")}):
        restoring = pickler.loads(pickled)  # as on a worker of Beam's that lacks this package
    bits = pa.array([np.array([-0.1]).view(np.int64), None, None], pa.large_list(pa.int64()))
    narrow = pa.array([None, [0.5], None], pa.large_list(pa.float32()))
    key = tfma.constants.ARROW_RECORD_BATCH_KEY
    batch = pa.RecordBatch.from_pydict({"y" + BITS_SUFFIX: bits, "y": narrow})
    (restored,) = restoring.process({key: batch})
    assert restored[key].to_pydict() == {"y": [[-0.1], [0.5], None]}


SEQUENCE_SCHEMA = """
feature { name: "id" type: INT shape { dim { size: 1 } } presence { min_fraction: 1 } }
feature { name: "##SEQUENCE##" type: STRUCT struct_domain { feature { name: "clicks" type: FLOAT } } }
tensor_representation_group { key: "" value {
  tensor_representation { key: "id" value { dense_tensor { column_name: "id" shape { dim { size: 1 } } } } }
  tensor_representation {
    key: "clicks" value { ragged_tensor { feature_path { step: "##SEQUENCE##" step: "clicks" } } }
  }
} }
"""
SEQUENCE_PREPROCESSING = """
import tensorflow as tf
import tensorflow_transform as tft

def preprocessing_fn(row):
    total = tf.reduce_sum(row["clicks"], axis=[1, 2])[:, None]
    return {"id": row["id"], "total": tft.scale_to_0_1(total), "clicks": row["clicks"].merge_dims(1, 2)}
"""


def test_sequence_examples_go_through_their_graph_as_in_transform(tmp_path):
    sequences = []
    for number in range(12):
        sequence = tf.train.SequenceExample()
        sequence.context.feature["id"].int64_list.value.append(number)
        for step in range(number % 4):
            sequence.feature_lists.feature_list["clicks"].feature.add().float_list.value.extend([number, step])
        sequences.append(sequence.SerializeToString())
    (tmp_path / "rows/Split-train").mkdir(parents=True)
    (tmp_path / "rows/Split-train/rows.gz").write_bytes(gzip.compress(records.framed(sequences)))
    for name, text in {"schema/schema.pbtxt": SEQUENCE_SCHEMA, "code/steps.py": SEQUENCE_PREPROCESSING}.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    kinds = tfx.types.standard_artifacts
    payload = "FORMAT_TF_SEQUENCE_EXAMPLE"
    splits = {"split_names": '["train"]'}
    rows = tfx.dsl.Importer(
        str(tmp_path / "rows"), kinds.Examples, properties=splits, custom_properties={"payload_format": payload}
    ).with_id("Rows")
    schema = tfx.dsl.Importer(str(tmp_path / "schema"), kinds.Schema).with_id("Schema")
    transform = tfx.components.Transform(
        rows.outputs["result"],
        schema.outputs["result"],
        str(tmp_path / "code/steps.py"),
        disable_statistics=True,
        disable_analyzer_cache=True,
    )
    taxi.run(tmp_path, [rows, schema, transform])

    graph = taxi.latest(tmp_path, "TransformGraph").uri
    raw = artifact("Examples", tmp_path / "rows", **splits)
    raw.set_string_custom_property("payload_format", payload)
    ours = transforming.transformed(graph, stages.patterns_of(raw), payload, f"{tmp_path}/ours")

    def read(pattern):
        found = tf.data.TFRecordDataset(sorted(tf.io.gfile.glob(pattern)), "GZIP").as_numpy_iterator()
        return [tf.train.Example.FromString(record) for record in found]

    theirs = read(f"{taxi.latest(tmp_path, 'Examples').uri}/Split-train/*")
    assert len(theirs) == 12
    assert read(ours.splits["train"][0]) == sorted(theirs, key=lambda it: it.features.feature["id"].int64_list.value[0])
    assert stages.are_raw(raw, [graph]) is True
