"""The benchmarks use private names of the package, so a change to those must not break them unnoticed."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("command", "expected"),
    [("benchmarks --smoke worker-cost", "| Spawn to exit, s |"), ("benchmarks.chaos --help", "--faults")],
)
def test_it_runs(command, expected):
    checkout = Path(__file__).parents[2]
    assert expected in subprocess.check_output([sys.executable, "-m", *command.split()], cwd=checkout, text=True)
