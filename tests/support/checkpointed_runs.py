"""Trains `checkpointed_model` through TFX's Trainer, on any root."""

import random

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.gated_runs import MODULES

CRASH_AT = 7  # a step after a checkpoint


def publish(root, crash_at, module=str(MODULES / "checkpointed_model.py"), **args):
    """Returns the weights that were published, and the step at which the last attempt began."""
    from tests.support import direct

    numbers = random.Random(0)
    features = [[numbers.random() for _ in range(3)] for _ in range(64)]
    with fsspec.open(f"{root}/examples/Split-train/data.parquet", "wb") as file:
        pq.write_table(pa.table({"x": features, "y": [sum(row) for row in features]}), file)
    args = {"backend": "local", "framework": "pytorch", "num_workers": 2, "max_restarts": 1, "timeout": "5m", **args}
    model, _ = direct.do(root, args, custom_config={"crash_at": crash_at}, module_file=module)
    with fsspec.open(f"{model.uri}/Format-Serving/model.safetensors") as file:
        return file.read(), model.get_float_custom_property("metric.resumed_at")
