"""Holds back what a call gives to a mean or a sum, as with `add_metric`, until it is joined for the whole batch."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from tfx_k8s_trainer._frameworks.tensorflow.patching import patch

_thread = threading.local()


class Update(NamedTuple):
    apply: Callable[..., Any]
    tensors: list[Any]  # the values, and their weights if there are any


@contextlib.contextmanager
def held_back() -> Iterator[list[Update]]:
    updates: list[Update] = []
    _thread.updates = updates
    try:
        yield updates
    finally:
        _thread.updates = None


def install(metric_class: type) -> None:
    @patch(metric_class, "update_state", takes=("values", "sample_weight"))
    def update_state(stock: Any, self: Any, values: Any, sample_weight: Any = None) -> Any:
        updates = getattr(_thread, "updates", None)
        if updates is None:
            return stock(self, values, sample_weight)
        given = [values] if sample_weight is None else [values, sample_weight]
        updates.append(Update(functools.partial(stock, self), [tf.cast(each, self.dtype) for each in given]))
        return None
