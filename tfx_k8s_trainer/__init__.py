"""Distributed training for TFX's Trainer on Kubernetes."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tfx_k8s_trainer import _triton
from tfx_k8s_trainer._errors import ConfigError, TrainingError

if TYPE_CHECKING:
    from tfx_k8s_trainer._bulk_inferrer import BulkInferrer
    from tfx_k8s_trainer._component import Trainer
    from tfx_k8s_trainer._config.args import TrainingArgs
    from tfx_k8s_trainer._direct import Result, run
    from tfx_k8s_trainer._evaluator import Evaluator
    from tfx_k8s_trainer._tuner import Tuner

__all__ = [
    "BulkInferrer",
    "ConfigError",
    "Evaluator",
    "Result",
    "Trainer",
    "TrainingArgs",
    "TrainingError",
    "Tuner",
    "run",
]
__version__ = "0.2.0"

# This file also runs in workers, whose image may have neither TFX nor pydantic.
_LAZY = {
    "Trainer": "_component",
    "TrainingArgs": "_config.args",
    "Result": "_direct",
    "run": "_direct",
    "Tuner": "_tuner",
    "Evaluator": "_evaluator",
    "BulkInferrer": "_bulk_inferrer",
}

_triton.install_hooks()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
