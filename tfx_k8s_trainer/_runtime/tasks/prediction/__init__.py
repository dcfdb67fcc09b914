"""The task of the Evaluator and the BulkInferrer. It runs in the ranks, and calls a `predict_fn` on all rows of some
splits. The output is an Examples artifact's folders.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from tfx_k8s_trainer._protocol.folder import RunFolder
from tfx_k8s_trainer._runtime.tasks import Place, user_module
from tfx_k8s_trainer.worker._data.options import require, require_arrow

STEPS = 100  # progress is reported in percent


class Model(NamedTuple):
    folder: str
    # For each column, the prediction that it takes; "" for the only one. None writes all under their own names.
    outputs: dict[str, str] | None = None


class Request(NamedTuple):
    splits: dict[str, list[str]]  # their files' patterns
    models: list[Model]
    batch_size: int
    features: Any = None  # as for worker.batches
    columns: list[str] | None = None  # those that are copied to the output; None for all
    required: tuple[str, ...] = ()  # columns in which every row must have a value


def load(data: dict[str, Any], place: Place) -> Callable[[], object]:
    predict_fn = user_module.function(data, place)
    require("Predicting", {"numpy": "numpy", "google_crc32c": "google-crc32c"})
    require_arrow("Predicting")
    from tfx_k8s_trainer._runtime.tasks.prediction import job

    request = Request(*data["request"])
    request = request._replace(models=[Model(*model) for model in request.models])
    return functools.partial(job.run, request, predict_fn, RunFolder(place.job_spec.run_dir).checkpoints)
