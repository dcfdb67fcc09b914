"""`doctor --accelerators` on this machine: real all-reduces on the CPU, and a pretend driver."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from dev.cluster import pretend_driver
from tests.support import cli

WITHOUT_TFX = "import sys; sys.modules['tfx'] = None; from tfx_k8s_trainer._cli import main; main()"


def words(**args):
    return ["doctor", "--accelerators", *cli.settings({"backend": "local", "num_workers": 2, **args})]


def by_check(findings):
    return {each["check"]: f"{each['status']}: {each['message']}" for each in findings}


@pytest.mark.parametrize("framework", ["jax", "pytorch", "tensorflow"])
def test_an_all_reduce_crosses_two_of_the_workers_without_tfx(framework):
    command = [sys.executable, "-c", WITHOUT_TFX, *words(framework=framework, num_workers=5), "-o", "json"]
    doctor = subprocess.run(command, capture_output=True, text=True, check=False)
    assert doctor.returncode == 0, doctor.stdout + doctor.stderr
    found = by_check(json.loads(doctor.stdout))
    assert found["workers"] == "ok: 2 worker(s) ran on this machine."
    assert found["driver"].startswith("skipped")
    timed = re.fullmatch(r"ok: 16 MiB over 2 CPUs in (.*) ms: .* of (.*) GB/s, across 2 workers.", found["all-reduce"])
    assert float(timed[1]) * float(timed[2]) == pytest.approx(2**24 / 1e6, rel=0.05)


@pytest.mark.skipif(not shutil.which("cc") or sys.platform != "linux", reason="the pretend driver needs Linux and cc")
@pytest.mark.parametrize(
    ("visible", "check", "message"),
    [
        ("0,1", "devices", "On rank 0, jax sees 0 of its 1 GPU"),
        ("1,1", "devices", "Workers 0 and 1 both have 01000000-"),
        ("0,7", "driver", "fails on rank 1: cuInit gives CUDA_ERROR_NO_DEVICE"),
        ("0", "workers", "need more GPUs than the 1 visible"),
    ],
)
def test_faults_of_the_driver_the_devices_and_the_framework(tmp_path, monkeypatch, visible, check, message):
    pretend_driver.install(tmp_path)
    for name in ("nvidia0", "nvidia1"):
        (tmp_path / name).touch()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    env = {"LD_LIBRARY_PATH": str(tmp_path / "lib64"), "PRETEND_DEV": str(tmp_path)}
    found = by_check(cli.data(*words(framework="jax", num_gpus_per_worker=1, env=env), status=1))
    assert [name for name, text in found.items() if text.startswith("failed")] == [check]
    assert message in found[check]
    assert found["all-reduce"].startswith("skipped")


@pytest.mark.parametrize(
    ("source", "message"),
    [("import os; os.abort()", "It ended with signal 6"), ("import time; time.sleep(600)", "did not end in time")],
)
def test_a_framework_that_dies_or_hangs_is_a_finding(tmp_path, source, message):
    (tmp_path / "jax.py").write_text(source)
    found = by_check(cli.data(*words(framework="jax", env={"PYTHONPATH": str(tmp_path)}), "--timeout=15", status=1))
    assert message in found["all-reduce"]
