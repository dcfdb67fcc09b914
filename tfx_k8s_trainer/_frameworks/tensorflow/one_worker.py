"""Gives the unseeded shuffles of a single worker their seeds from the run's, so that a restart reads the same batches.

On several workers, `seeds` does that and more. A version that these patches do not fit goes without them.
"""

from __future__ import annotations

import importlib
import random
import sys
import threading
from typing import Any

from tfx_k8s_trainer import _import_hooks
from tfx_k8s_trainer._debug import swallowed
from tfx_k8s_trainer._frameworks.tensorflow.patching import UnfitError, patch, replaced

_LIMIT = 2**31 - 1


def seed_shuffles(seed: int) -> None:
    stream = random.Random(f"{seed} shuffles")
    random.seed(seed)
    _import_hooks.after_import("numpy.random", lambda: sys.modules["numpy.random"].seed(seed))
    _import_hooks.after_import("tensorflow", lambda: _seed_datasets(stream))
    _import_hooks.after_import("tf_keras", lambda: _seed_arrays_of_tf_keras(stream))


def _seed_datasets(stream: random.Random) -> None:
    with swallowed(UnfitError, ImportError):
        eager = importlib.import_module("tensorflow.python.eager.context")

        @patch(importlib.import_module("tensorflow.python.data.util.random_seed"), "get_seed", takes=("seed",))
        def get_seed(stock: Any, seed: Any) -> Any:
            # A dataset that is made within a function would get the same seed at each call.
            is_main_line = eager.executing_eagerly() and threading.current_thread() is threading.main_thread()
            if seed is None and is_main_line and eager.global_seed() is None:
                seed = stream.randrange(1, _LIMIT)
            return stock(seed)


def _seed_arrays_of_tf_keras(stream: random.Random) -> None:
    """One iterator serves all epochs, so a seed does not repeat them."""
    with swallowed(UnfitError, ImportError, AttributeError):
        random_seed = importlib.import_module("tensorflow.python.framework.random_seed")

        @patch(importlib.import_module("tf_keras.src.engine.data_adapter").TensorLikeDataAdapter, "__init__")
        def initialize(stock: Any, *args: Any, **kwargs: Any) -> None:
            stock_get_seed = random_seed.get_seed

            def get_seed(op_seed: Any) -> Any:
                seeds = stock_get_seed(op_seed)
                return stock_get_seed(stream.randrange(1, _LIMIT)) if seeds[0] is None else seeds

            with replaced(random_seed, "get_seed", get_seed):
                stock(*args, **kwargs)
