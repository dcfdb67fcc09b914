"""Makes random draws equal on all ranks where they run one program, and different where replicas hold other rows."""

from __future__ import annotations

import contextlib
import random
import threading
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import random_seed
from tensorflow.python.ops import stateful_random_ops

from tfx_k8s_trainer._frameworks.tensorflow import program, strategy, whole_batch
from tfx_k8s_trainer._frameworks.tensorflow.patching import patch

_LIMIT = 2**31 - 1
_REPLICA_STRIDE = 1_000_003  # Keras gives its layers neighbouring seeds

_thread = threading.local()


def replica_offset() -> int:
    """What this replica adds to a seed that the program has chosen, so that dropout differs by replica."""
    if whole_batch.is_active() or not whole_batch.is_in_replica():
        return 0
    context = tf.distribute.get_replica_context()
    if not strategy.spans_group(context.strategy):
        return 0
    return int(tf.get_static_value(context.replica_id_in_sync_group)) * _REPLICA_STRIDE % _LIMIT


@contextlib.contextmanager
def equal_on_all_ranks(is_equal: bool) -> Iterator[None]:
    """Decides for the operations without a seed that are made in this block."""
    outer = getattr(_thread, "is_equal", None)
    _thread.is_equal = is_equal
    try:
        yield
    finally:
        _thread.is_equal = outer


def install() -> None:
    me = program.current()

    def stream() -> random.Random | None:
        if whole_batch.is_active() and whole_batch.is_in_replica():
            replica = int(tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group))
            return me.step_seeds.of(replica)
        is_equal = getattr(_thread, "is_equal", None)
        if is_equal is None:
            # A seeded draw in a dataset's function would repeat in every epoch, so those stay without a seed.
            is_equal = tf.executing_eagerly() and threading.current_thread() is threading.main_thread()
        return me.main_line_seeds if is_equal else None

    @patch(random_seed, "get_seed")
    def get_seed(stock: Any, op_seed: Any) -> Any:
        first, second = stock(op_seed)
        if first is not None:
            return (first + replica_offset()) % _LIMIT, second
        source = stream()
        if source is None:
            return None, None
        seeds = (source.randrange(1, _LIMIT), source.randrange(1, _LIMIT))
        if not tf.executing_eagerly():
            me.seeds_in_functions.add(seeds)
        return seeds

    @patch(stateful_random_ops, "get_replica_id")
    def get_replica_id(stock: Any) -> Any:
        """A `tf.random.Generator` gives each replica a stream of its own."""
        return 0 if whole_batch.is_active() and whole_batch.is_in_replica() else stock()

    @patch(strategy.Extended, "_distribute_datasets_from_function")
    def distribute_datasets_from_function(stock: Any, *args: Any, **kwargs: Any) -> Any:
        with equal_on_all_ranks(False):  # each worker may draw its own rows from the same files
            return stock(*args, **kwargs)
