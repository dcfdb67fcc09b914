"""What the callbacks of release 0.1.0 saved resumes to the weights of that release's undisturbed run."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.released.callback_programs import CASES, EPOCHS, STEPS_PER_EPOCH, STORED


def resume_as_twins(tmp_path, cases, **variables):
    for case in cases:
        shutil.copytree(STORED / case, tmp_path / case)
    command = [sys.executable, "-m", "tests.released.callback_programs", tmp_path, *cases]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2], env={**os.environ, **variables})
    outcomes = json.loads((tmp_path / "outcomes.json").read_text())
    found = {}
    expected = {}
    for case in cases:
        weights = pytest.approx(json.loads((STORED / f"{case}.json").read_text())["undisturbed"], abs=1e-5)
        steps_left = EPOCHS * STEPS_PER_EPOCH - CASES[case][1]
        for way, steps in (("once", steps_left), ("after two more crashes", steps_left - 1 - 4)):
            found[case, way] = outcomes[case][way]
            expected[case, way] = {"steps": steps, "weights": weights}
    assert found == expected
    return outcomes


def test_keras_and_tf_keras_on_tensorflow(tmp_path):
    resume_as_twins(tmp_path, ["keras-tensorflow", "tf_keras"], KERAS_BACKEND="tensorflow")


def test_keras_on_jax(tmp_path):
    resume_as_twins(tmp_path, ["keras-jax"], KERAS_BACKEND="jax")


def test_lightning_and_transformers(tmp_path):
    cases = ["lightning", "lightning-last-batch-left", "lightning-epoch-end", "transformers"]
    outcomes = resume_as_twins(tmp_path, cases)
    assert "start_step=callback.step" in outcomes["lightning"]["without start_step"]
