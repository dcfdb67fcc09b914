"""The scope in which a step runs: every replica holds the whole batch, and believes that it is the only one.

So Keras and the program compute the loss, the metrics and the update exactly as on one machine. Only within
`own_share()`, where the model is called, do the replicas hold different rows and see each other.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import values

from tfx_k8s_trainer._frameworks.tensorflow.patching import patch, require
from tfx_k8s_trainer._frameworks.tensorflow.strategy import Extended

_LOCAL = tf.VariableAggregation.ONLY_FIRST_REPLICA  # is read without asking the other workers

_owner: int | None = None  # the thread that has entered the scope; each local replica runs in a further one
_sharing: list[int] = []
_has_replica_state = False


@contextlib.contextmanager
def scope() -> Iterator[None]:
    global _owner  # noqa: PLW0603
    outer = _owner
    _owner = threading.get_ident()
    try:
        yield
    finally:
        _owner = outer


@contextlib.contextmanager
def own_share() -> Iterator[None]:
    _sharing.append(threading.get_ident())
    try:
        yield
    finally:
        _sharing.remove(threading.get_ident())


def is_active() -> bool:
    if _owner is None:
        return False
    if threading.get_ident() == _owner:
        return not _sharing  # it merges for the replicas, which have all paused at the same line
    return is_in_replica() and threading.get_ident() not in _sharing


def is_in_replica() -> bool:
    return tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()


def has_replica_state() -> bool:
    """Whether a loop of the program's own has left variables that can be read only with all ranks' help."""
    return _has_replica_state


def read_locally(variable: Any) -> None:
    """Marks a variable that is equal on all replicas, and that TensorFlow would add up over them when it is read."""
    if isinstance(variable, values.SyncOnReadVariable) and variable._aggregation != _LOCAL:
        variable._stock_aggregation = variable._aggregation
        variable._aggregation = _LOCAL


def is_local(variable: Any) -> bool:
    return bool(variable.aggregation == _LOCAL)


def install() -> None:
    _count_one_replica()
    _reduce_over_one_replica()
    _track_equal_variables()


def _count_one_replica() -> None:
    require(Extended, "_num_replicas_in_sync")
    stock = Extended._num_replicas_in_sync.fget
    Extended._num_replicas_in_sync = property(lambda self: 1 if is_active() else stock(self))


def _reduce_over_one_replica() -> None:
    @patch(tf.distribute.ReplicaContext, "all_reduce", takes=("reduce_op", "value"))
    def all_reduce(stock: Any, self: Any, reduce_op: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        return value if is_active() else stock(self, reduce_op, value, *args, **kwargs)

    @patch(tf.distribute.ReplicaContext, "all_gather", takes=("value",))
    def all_gather(stock: Any, self: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        return value if is_active() else stock(self, value, *args, **kwargs)

    @patch(Extended, "_replica_ctx_all_reduce", takes=("reduce_op", "value"))
    def replica_all_reduce(stock: Any, self: Any, reduce_op: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        return value if is_active() else stock(self, reduce_op, value, *args, **kwargs)

    @patch(Extended, "_reduce_to", takes=("reduce_op", "value"))
    def reduce_to(stock: Any, self: Any, reduce_op: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        return _mirrored(value) if is_active() else stock(self, reduce_op, value, *args, **kwargs)

    @patch(Extended, "_batch_reduce_to")
    def batch_reduce_to(stock: Any, self: Any, reduce_op: Any, pairs: Any, *args: Any, **kwargs: Any) -> Any:
        if is_active():
            return [_mirrored(value) for value, _ in pairs]
        return stock(self, reduce_op, pairs, *args, **kwargs)


def _mirrored(value: Any) -> Any:
    """What a reduction returns, of values that are equal already."""
    if isinstance(value, values.DistributedValues):
        return values.Mirrored([_read(each) for each in value._values])
    return value


def _read(value: Any) -> Any:
    return value.read_value() if isinstance(value, tf.Variable) else value


def _track_equal_variables() -> None:
    """A metric that is updated with the whole batch has its final value on every replica."""

    @patch(values.SyncOnReadVariable, "_update_replica")
    def update_replica(stock: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        global _has_replica_state  # noqa: PLW0603
        if is_active():
            read_locally(self)
        else:
            self._aggregation = getattr(self, "_stock_aggregation", self._aggregation)
            _has_replica_state = _has_replica_state or _owner is None
        return stock(self, *args, **kwargs)
