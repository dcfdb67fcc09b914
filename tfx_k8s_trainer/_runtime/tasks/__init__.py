"""The tasks that run in a rank. Each module's `load(data, place)` imports the user's code and returns a call."""

from __future__ import annotations

import importlib
import json
from collections.abc import Callable
from typing import NamedTuple

from tfx_k8s_trainer._protocol.job_spec import JobSpec, Task
from tfx_k8s_trainer._protocol.messages import TrialFailure


class Place(NamedTuple):
    job_spec: JobSpec
    beside: str  # the folder of the user's main file
    scratch: str  # this rank's own, for this attempt
    worker: int = 0
    trial_failure: TrialFailure | None = None


def load(task: Task, place: Place) -> Callable[[], object]:
    module = importlib.import_module(f"{__name__}.{task.entry}")
    call: Callable[[], object] = module.load(json.loads(task.data), place)
    return call
