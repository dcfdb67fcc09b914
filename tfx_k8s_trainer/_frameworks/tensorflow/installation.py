"""Installs the patches as the program imports TensorFlow, Keras 3 and tf_keras, in whatever order."""

from __future__ import annotations

import functools
import importlib
import random
import sys
from typing import Any

from tfx_k8s_trainer import _import_hooks
from tfx_k8s_trainer._frameworks.tensorflow import program
from tfx_k8s_trainer._frameworks.tensorflow.patching import UnfitError
from tfx_k8s_trainer._protocol.causes import TaskError

# In the order in which they are installed. Each of these modules has an `install`.
_PATCHES = {
    "tensorflow": ("strategy", "whole_batch", "seeds", "calls", "saving"),
    "keras": ("for_keras",),
    "tf_keras": ("for_tf_keras",),
}
_TESTED = "TensorFlow 2.21 with Keras 3.16 or tf_keras 2.21"

_imported: set[str] = set()
_patched: set[str] = set()


def patch_on_import() -> None:
    random.seed(program.current().seed)
    _import_hooks.after_import("numpy.random", _seed_numpy)
    for library in _PATCHES:
        _import_hooks.after_import(library, functools.partial(_on_import, library))


def _seed_numpy() -> None:
    sys.modules["numpy.random"].seed(program.current().seed)
    _seed_default_rng("numpy")


def _seed_default_rng(stream: str) -> None:
    bits = random.Random(f"{program.current().seed} {stream}").getrandbits
    sys.modules["numpy.random"].bit_generator.randbits = bits  # where default_rng() looks


def _on_import(library: str) -> None:
    """TensorFlow and Keras import each other, so either may finish first."""
    _imported.add(library)
    if library == "tensorflow" and "numpy.random" in sys.modules:
        _seed_default_rng("after tensorflow")  # its import may take seeds, unless the fork server has done it
    if "tensorflow" not in _imported:
        return
    for name in _PATCHES:
        if name in _imported and name not in _patched:
            _patched.add(name)
            _patch(name)


def _patch(name: str) -> None:
    library = sys.modules[name]
    if name == "keras" and library.backend.backend() != "tensorflow":
        return
    try:
        for module in _PATCHES[name]:
            importlib.import_module(f"{__package__}.{module}").install()
    except (UnfitError, ImportError, AttributeError) as error:
        unfit = TaskError(
            "setup",
            f"has {name} {getattr(library, '__version__', '')}, which cannot train on several workers here ({error})",
            f"Use {_TESTED}, or a release of tfx-k8s-trainer that knows this version.",
        )
        if name == "tensorflow":
            raise unfit from None
        _refuse_fit(library, unfit)


def _refuse_fit(keras: Any, error: TaskError) -> None:
    """TensorFlow imports Keras for every program, and one that has a loop of its own needs no patch of it."""

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise error

    for name in ("fit", "evaluate", "train_on_batch", "test_on_batch"):
        setattr(keras.Model, name, refuse)
