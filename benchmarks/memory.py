"""Measures a local worker's memory after a training step, against the first release, which has no fork server."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness.session import Session
from benchmarks.harness.tables import Target, compared, comparison
from benchmarks.harness.trial import Trial
from benchmarks.recovery import FRAMEWORKS
from dev.environment.tools import CHECKOUT

_RELEASED = "0bc2f65"
_TRAIN = """
import json, sys
from tests.support import direct

for folder, framework, module, config in json.loads(sys.argv[1]):
    direct.do(folder, {"backend": "local", "framework": framework}, module_file=module, custom_config=config)
"""


def measure(session: Session) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        files = subprocess.check_output(["git", "archive", "--prefix=released/", _RELEASED], cwd=CHECKOUT)
        subprocess.run(["tar", "--extract", "--directory", folder], input=files, check=True)
        now, before = (_weigh(checkout, Path(folder)) for checkout in (CHECKOUT, Path(folder, "released")))
    rows = (compared(f"{name}, MB", [now[name]], [before[name]], Target("at most", 1.1)) for name in FRAMEWORKS)
    yield comparison("First release", *rows)


def _weigh(checkout: Path, parent: Path) -> dict[str, float]:
    trials = [Trial(parent, f"steps_{name}", name, workers=1, plot="weigh_worker") for name in FRAMEWORKS]
    calls = [(str(it.folder), it.framework, str(it.code / f"{it.workload}.py"), it.config) for it in trials]
    variables = {**os.environ, "PYTHONPATH": str(checkout)}
    subprocess.run(
        [sys.executable, "-c", _TRAIN, json.dumps(calls)], cwd=checkout, env=variables, check=True, capture_output=True
    )
    return {trial.framework: trial.marks()["megabytes"] for trial in trials}
