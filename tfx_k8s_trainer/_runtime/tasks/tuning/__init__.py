"""The Tuner's task. It runs in the ranks: each worker takes trials from the run folder until none is left."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tfx_k8s_trainer._runtime.tasks import Place


def load(data: dict[str, Any], place: Place) -> Callable[[], bool]:
    if data["search"]:
        from tfx_k8s_trainer._runtime.tasks.tuning import of_run_fn

        return of_run_fn.load(data, place)
    from tfx_k8s_trainer._runtime.tasks.tuning import of_tuner_fn

    return of_tuner_fn.load(data, place)
