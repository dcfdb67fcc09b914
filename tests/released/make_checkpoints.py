"""Made the folder `checkpoints`, on release 0.1.0:

mkdir /tmp/old && git archive f400ddb | tar -x -C /tmp/old
export PYTHONPATH=/tmp/old
KERAS_BACKEND=jax .venv/bin/python tests/released/make_checkpoints.py keras-jax
.venv/bin/python tests/released/make_checkpoints.py keras-tensorflow tf_keras
.venv/bin/python tests/released/make_checkpoints.py transformers lightning{,-last-batch-left,-epoch-end}
"""

import json
import os
import shutil
import sys

import numpy as np
import pyarrow as pa
from callback_programs import BATCH, CASES, ROWS, STEPS_PER_EPOCH, STORED, attempt
from pyarrow import parquet

import tfx_k8s_trainer

SCRATCH = "/tmp/released-checkpoints"  # orbax stores the path at which it wrote


def make_rows():
    x = np.random.default_rng(0).normal(size=(BATCH * STEPS_PER_EPOCH, 3)).astype("f")
    parquet.write_table(pa.table({"x": list(x), "y": x @ np.float32([-1, 2, 3])}), ROWS)


def make(case):
    fit, step = CASES[case]
    undisturbed = attempt(fit, os.path.abspath(f"{case}-undisturbed"))
    folder = os.path.abspath(case)
    attempt(fit, folder, every_steps=step, crashes_after=step)
    shutil.rmtree(STORED / case, ignore_errors=True)
    shutil.copytree(folder, STORED / case)
    assert attempt(fit, folder)["weights"] == undisturbed["weights"]
    (STORED / f"{case}.json").write_text(json.dumps({"undisturbed": undisturbed["weights"]}) + "\n")


if __name__ == "__main__":
    assert tfx_k8s_trainer.__version__ == "0.1.0"
    if not STORED.exists():
        STORED.mkdir()
        make_rows()
    shutil.rmtree(SCRATCH, ignore_errors=True)
    os.mkdir(SCRATCH)
    os.chdir(SCRATCH)
    for case in sys.argv[1:]:
        make(case)
