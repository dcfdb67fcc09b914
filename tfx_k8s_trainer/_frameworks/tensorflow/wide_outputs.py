"""Spares the replicas from joining a wide output, such as a language model's, that only stock losses and metrics read.

Those reduce each row's last axis by itself. So they can run on the share, and their small results are joined instead.
Keras gets a narrow stand-in for the output, from which it takes only the rank, the type and the mask.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfx_k8s_trainer._frameworks.tensorflow import calls, shares
from tfx_k8s_trainer._frameworks.tensorflow.calls import Join, Joiner
from tfx_k8s_trainer._frameworks.tensorflow.library import Library
from tfx_k8s_trainer._frameworks.tensorflow.patching import patch, replaced

_WIDE_ROW = 512  # numbers; below that, one collective for the output is faster than one for each loss and metric
_STAND_IN_WIDTH = 2  # Keras treats a last axis of 1 differently
_ROW_BY_ROW = {
    *("accuracy", "acc", "categoricalaccuracy", "sparsecategoricalaccuracy"),
    *("topkcategoricalaccuracy", "sparsetopkcategoricalaccuracy"),
    *("binarycrossentropy", "categoricalcrossentropy", "sparsecategoricalcrossentropy"),
    *("meansquarederror", "mse", "meanabsoluteerror", "mae"),
}


def are_read_row_by_row(library: Library, model: Any) -> bool:
    def is_known(given: Any) -> bool:
        if not isinstance(given, str):
            kind = given if hasattr(given, "__name__") else type(given)
            if not kind.__module__.startswith(f"{library.keras.__name__}."):
                return False
            given = kind.__name__
        return given.lower().replace("_", "") in _ROW_BY_ROW

    given = [each for each in tf.nest.flatten(library.losses_and_metrics(model)) if each is not None]
    return library.has_stock_steps(model) and not model.run_eagerly and all(map(is_known, given))


class KeepingWideOutputs(calls.Sharing):
    """For a step of a model whose outputs are read row by row."""

    _share: Any = None
    _rows: Any = None

    def join_outputs(self, joiner: Joiner, outputs: list[Any], joins: list[Join | None]) -> list[Callable[[], Any]]:
        if joins != [Join.ROWS] or not _is_wide(outputs[0]):
            return super().join_outputs(joiner, outputs, joins)
        [self._share] = outputs
        self._rows = joiner.rows
        stand_in = self.replica.pad(tf.zeros_like(self._share[..., :_STAND_IN_WIDTH]), joiner.rows)
        mask = getattr(self._share, "_keras_mask", None)
        whole_mask = None if mask is None else joiner.tensor(mask, Join.ROWS)

        def get() -> Any:
            if whole_mask:
                stand_in._keras_mask = whole_mask()
            return stand_in

        return [get]

    def on_share(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if self._share is None:
            return function

        def per_row(labels: Any, stand_in: Any, **options: Any) -> Any:
            own_labels = shares.cut(labels, *shares.bounds(self._rows, self.replica.index, self.replica.count))
            joiner = Joiner(self.replica, self._rows)
            whole = joiner.output(function(own_labels, tf.cast(self._share, stand_in.dtype), **options), Join.ROWS)
            joiner.exchange()
            return whole()

        unconverted: Callable[..., Any] = tf.autograph.experimental.do_not_convert(per_row)
        return unconverted


def install(owner: type, method: str, attribute: str) -> None:
    """`method` calls the function of labels and predictions that is in `attribute`."""

    @patch(owner, method)
    def call(stock: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        handler = calls.current_handler()
        if not isinstance(handler, KeepingWideOutputs):
            return stock(self, *args, **kwargs)
        with replaced(self, attribute, handler.on_share(getattr(self, attribute))):
            return stock(self, *args, **kwargs)


def _is_wide(output: Any) -> bool:
    if output.shape.rank is None or output.shape.rank < 2 or (output.shape[-1] or 0) <= _STAND_IN_WIDTH:
        return False
    return math.prod(size or 1 for size in output.shape[1:]) >= _WIDE_ROW
