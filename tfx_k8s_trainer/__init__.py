"""Distributed training for TFX's Trainer on Kubernetes.

The public names load on first use, because this file runs in the workers as well as in the driver.
"""

from __future__ import annotations

import functools
import importlib
from typing import TYPE_CHECKING, Any

from tfx_k8s_trainer import _triton
from tfx_k8s_trainer._errors import ConfigError, TrainingError

if TYPE_CHECKING:
    from tfx_k8s_trainer._components.bulk_inferrer import BulkInferrer
    from tfx_k8s_trainer._components.evaluator import Evaluator
    from tfx_k8s_trainer._components.trainer import Trainer
    from tfx_k8s_trainer._components.tuner import Tuner
    from tfx_k8s_trainer._config.args import TrainingArgs
    from tfx_k8s_trainer._driver.direct import Result, run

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
_RELEASE = "0.2.0"
__version__: str  # the release and a digest of this build, such as 0.2.0+3f9a01c2d4

# This file also runs in workers, whose image may have neither TFX nor pydantic.
_LAZY = {
    "Trainer": "_components.trainer",
    "TrainingArgs": "_config.args",
    "Result": "_driver.direct",
    "run": "_driver.direct",
    "Tuner": "_components.tuner",
    "Evaluator": "_components.evaluator",
    "BulkInferrer": "_components.bulk_inferrer",
}

_triton.install_hooks()


@functools.cache
def _find_version() -> str:
    import hashlib
    import pathlib

    package = pathlib.Path(__file__).parent
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        digest.update(f"{path.relative_to(package)}\0".encode() + path.read_bytes())
    return f"{_RELEASE}+{digest.hexdigest()[:10]}"


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return _find_version()
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
