"""Makes the pipeline of a chaos run from `program/`, reads its journals, and trains its undisturbed twin."""

import json
import shutil
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.chaos.judge import Entry, Journal
from benchmarks.chaos.program import training as program
from benchmarks.chaos.schedule import WORKERS, Scenario
from benchmarks.harness.child import Child
from tests.support import records
from tests.support.training import Training

SECONDS_PER_STEP = 0.1
_ROWS = 1000
_FEWEST_TWIN_STEPS = 200
_MODULE = """
import training
from {library}_model import Model

def run_fn(fn_args):
    training.Rank(fn_args, Model).train()
"""


def pipeline(root: Path, scenario: Scenario, args: dict[str, Any], seconds_per_step: float, more: str = "") -> Training:
    """`more` is added to the module's source."""
    variables = {
        "CHAOS_SECONDS_PER_STEP": str(seconds_per_step),
        "CHAOS_EQUAL_DRAWS": "yes" if scenario.is_elastic else "",
    }
    args = {
        **args,
        "num_workers": WORKERS,
        "framework": "pytorch" if scenario.library == "numpy" else scenario.library,
        "env": {**args.get("env", {}), **variables},
    }
    training = Training(root, args, _MODULE.format(library=scenario.library) + more)
    training.is_new_each_time = True
    for name in ("training.py", f"{scenario.library}_model.py"):
        shutil.copy(Path(program.__file__).with_name(name), training.root / "code")
    inputs = np.random.default_rng(0).normal(size=(_ROWS, program.FEATURES))
    rows = [{"x": row.tolist(), "y": [float(np.sin(row[0]) + row[1] * row[2])]} for row in inputs]
    for split in ("train", "eval"):
        records.write(training.root / "examples" / f"Split-{split}" / "rows.gz", rows, "gzip")
    return training


def run_step(training: Training) -> tuple[str, float]:
    """The error, if any, and when the pipeline ended."""
    try:
        training.run()
    except Exception as error:
        return f"{type(error).__name__}: {error}", time.time()
    return "", time.time()


def journals(training: Training) -> dict[tuple[str, int], Journal]:
    """By the run's name and the attempt's number."""
    found = {}
    for path in training.control.glob("journal-*"):
        run_name, _, attempt = path.name.removeprefix("journal-").rpartition(".")
        whole_lines = path.read_text().split("\n")[:-1]
        found[run_name, int(attempt)] = [Entry(**json.loads(line)) for line in whole_lines]
    return found


class Twins:
    """The same programs with no fault, on local workers. Each is trained when a run first needs it."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._lock = threading.Lock()
        self._journals: dict[tuple[str, bool], Journal] = {}

    def of(self, scenario: Scenario, steps: int) -> Journal:
        """It has an entry for each step from 0 to at least `steps`."""
        key = (scenario.library, scenario.is_elastic)
        with self._lock:
            if len(self._journals.get(key, ())) <= steps:
                self._journals[key] = self._train(scenario, max(2 * steps, _FEWEST_TWIN_STEPS))
            return self._journals[key]

    def _train(self, scenario: Scenario, steps: int) -> Journal:
        training = pipeline(self._root, scenario, {"backend": "local"}, seconds_per_step=0)
        (training.control / "goal").write_text(str(steps))
        error, _ = Child(run_step, training, log=training.root / "pipeline.log", kubeconfig=None).result()
        if error:
            raise RuntimeError(f"The undisturbed twin in {scenario.library} failed: {error}")
        (journal,) = journals(training).values()
        return journal
