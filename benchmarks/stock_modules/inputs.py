"""The steps before the Trainer. TFX's cache computes each once for all the modules that share it."""

import random
from pathlib import Path
from typing import Any

import tensorflow as tf
from tfx import v1 as tfx

from benchmarks.stock_modules.catalog import TFX_FOLDER, Module

_DIGITS = 600
_PIXELS = 784


def prepare(module: Module, root: Path) -> tuple[list[Any], dict[str, Any]]:
    """Returns the steps, and the Trainer's inputs among their outputs."""
    source = _example_gen(module.data, root)
    statistics = tfx.components.StatisticsGen(examples=source.outputs["examples"])
    # The taxi modules fill in missing values themselves, and expect sparse tensors.
    schema = tfx.components.SchemaGen(statistics.outputs["statistics"], infer_feature_shape=module.data != "taxi")
    inputs = {"examples": source.outputs["examples"], "schema": schema.outputs["schema"]}
    if module.preprocessing is None:
        return [source, statistics, schema], inputs

    import_path = "tfx." + module.preprocessing.removesuffix(".py").replace("/", ".")
    transform = tfx.components.Transform(
        **inputs, preprocessing_fn=f"{import_path}.preprocessing_fn", disable_statistics=True
    )
    inputs["examples"] = transform.outputs["transformed_examples"]
    inputs["transform_graph"] = transform.outputs["transform_graph"]
    return [source, statistics, schema, transform], inputs


def _example_gen(data: str, root: Path) -> Any:
    if data == "taxi":
        return tfx.components.CsvExampleGen(str(TFX_FOLDER / "examples/chicago_taxi_pipeline/data/simple"))
    if data == "imdb":
        return tfx.components.CsvExampleGen(str(TFX_FOLDER / "examples/imdb/data"))
    if data == "penguin":
        splits = [{"name": name, "pattern": f"Split-{name}/*"} for name in ("train", "eval")]
        folder = TFX_FOLDER / "components/testdata/penguin/data"
        return tfx.components.ImportExampleGen(str(folder), input_config=tfx.proto.Input(splits=splits))
    file = root / "digits/digits.tfrecord"
    if not file.exists():
        _write_digits(file)
    return tfx.components.ImportExampleGen(str(file.parent))


def _write_digits(file: Path) -> None:
    """Noise in MNIST's schema, in which each class brightens its own pixels. The wheel has no images."""
    draw = random.Random(0)
    file.parent.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(file)) as writer:
        for number in range(_DIGITS):
            digit = number % 10
            pixels = [draw.random() + (pixel % 10 == digit) for pixel in range(_PIXELS)]
            example = tf.train.Example()
            example.features.feature["image_floats"].float_list.value.extend(pixels)
            example.features.feature["image_class"].int64_list.value.append(digit)
            writer.write(example.SerializeToString())
