"""Cuts a whole batch into the replicas' shares and joins their results, in a way that gradients pass through.

A tensor is either whole, and equal on all replicas, or belongs to one replica's share. Each of the N replicas carries
1/N of a whole tensor's gradient, and all of its own share's. The sum over the replicas is then the right gradient of
any variable, whether it was used on a share, as a kernel is, or on the whole, as in a regularizer. No gradient is
larger than on one machine, so float16 overflows no sooner.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import cross_device_utils

from tfx_k8s_trainer._frameworks.tensorflow import whole_batch
from tfx_k8s_trainer._frameworks.tensorflow.patching import replaced


def bounds(rows: Any, index: int, count: int) -> tuple[Any, Any]:
    """The rows of share `index` of `count`. Shares differ by at most one row."""
    return rows * index // count, rows * (index + 1) // count


def is_tensor(value: Any) -> bool:
    return isinstance(value, (tf.Tensor, tf.SparseTensor, tf.RaggedTensor))


def has_rows(value: Any) -> bool:
    return is_tensor(value) and value.shape.rank != 0


def count_rows(tensor: Any) -> Any:
    """A Python number if it is known while tracing."""
    if tensor.shape.rank is not None and tensor.shape[0] is not None:
        return tensor.shape[0]
    return tensor.nrows(tf.int32) if isinstance(tensor, tf.RaggedTensor) else tf.shape(tensor)[0]


def cut(tensor: Any, start: Any, stop: Any) -> Any:
    """With the mask that Keras has attached to it."""
    part = _cut_sparse(tensor, start, stop) if isinstance(tensor, tf.SparseTensor) else tensor[start:stop]
    mask = getattr(tensor, "_keras_mask", None)
    if mask is not None:
        part._keras_mask = cut(mask, start, stop)
    return part


def _cut_sparse(tensor: Any, start: Any, stop: Any) -> Any:
    others = tensor.dense_shape[1:]
    begin = tf.concat([[tf.cast(start, tf.int64)], tf.zeros_like(others)], 0)
    size = tf.concat([[tf.cast(stop - start, tf.int64)], others], 0)
    part = tf.sparse.slice(tensor, begin, size)
    part.set_shape(tf.TensorShape([None]).concatenate(tensor.shape[1:]))
    return part


class Replica:
    """The replica in whose thread this is made."""

    def __init__(self, count: int) -> None:
        context = tf.distribute.get_replica_context()
        self._extended = context.strategy.extended
        self.index = int(tf.get_static_value(context.replica_id_in_sync_group))
        self.count = count

    def share_of(self, whole: Any) -> Any:
        entered = tf.nest.map_structure(self._enter, whole, expand_composites=True)
        if hasattr(whole, "_keras_mask"):
            entered._keras_mask = whole._keras_mask
        return cut(entered, *bounds(count_rows(whole), self.index, self.count))

    def pad(self, share: Any, rows: Any) -> Any:
        """With zeros in place of the other replicas' rows, so that `total` gives the whole."""
        start, stop = bounds(rows, self.index, self.count)
        others = tf.shape(share)[1:]
        before = tf.zeros(tf.concat([[start], others], 0), share.dtype)
        after = tf.zeros(tf.concat([[rows - stop], others], 0), share.dtype)
        padded = tf.concat([before, share, after], 0)
        padded.set_shape(tf.TensorShape([rows if isinstance(rows, int) else None]).concatenate(share.shape[1:]))
        return padded

    def fraction(self, rows: Any, dtype: Any) -> Any:
        start, stop = bounds(rows, self.index, self.count)
        return tf.cast((stop - start) / rows, dtype)

    def total(self, tensors: Sequence[Any]) -> list[Any]:
        """The sum of each tensor over the replicas, in one collective for each type of number."""
        positions = collections.defaultdict(list)
        for position, tensor in enumerate(tensors):
            positions[_wire_type(tensor.dtype)].append(position)
        totals = list(tensors)
        for dtype, chosen in positions.items():
            sums = self._all_reduce([tf.cast(tf.stop_gradient(tensors[position]), dtype) for position in chosen])
            for position, summed in zip(chosen, sums):
                tensor = tensors[position]
                summed.set_shape(tensor.shape)
                totals[position] = self._leave(tensor, tf.cast(summed, tensor.dtype))
        return totals

    def total_gradients(self, gradients: Sequence[Any]) -> list[Any]:
        dense = iter(self.total([gradient for gradient in gradients if isinstance(gradient, tf.Tensor)]))
        totals = []
        for gradient in gradients:
            if isinstance(gradient, tf.IndexedSlices):
                totals += self._all_reduce([gradient])
            else:
                totals.append(None if gradient is None else next(dense))
        return totals

    def _all_reduce(self, tensors: list[Any]) -> list[Any]:
        # With a new key in every step, TensorFlow asks the chief about each collective. A key serves one size only.
        has_fixed_size = all(isinstance(each, tf.Tensor) and each.shape.is_fully_defined() for each in tensors)
        new_keys = tf.executing_eagerly() or not has_fixed_size
        launcher = cross_device_utils.CollectiveReplicaLauncher
        keys = contextlib.nullcontext() if new_keys else replaced(launcher, "_prefer_unique_instance_key", False)
        with whole_batch.own_share(), keys:
            return list(self._extended._replica_ctx_all_reduce(tf.distribute.ReduceOp.SUM, tensors))

    def _enter(self, whole: Any) -> Any:
        """The same values, as a tensor of this replica's own."""

        def backward(gradient: Any) -> Any:
            [summed] = self.total([tf.convert_to_tensor(gradient)])
            return summed / self.count

        if not whole.dtype.is_floating:
            return whole
        return tf.custom_gradient(lambda tensor: (tf.identity(tensor), backward))(whole)

    def _leave(self, own: Any, summed: Any) -> Any:
        """`summed`, with a gradient that leads to this replica's term of the sum."""

        def backward(gradient: Any) -> Any:
            return self._enter(tf.convert_to_tensor(gradient)) * self.count, None

        if not own.dtype.is_floating:
            return summed
        return tf.custom_gradient(lambda _, tensor: (tf.identity(tensor), backward))(own, summed)


def _wire_type(dtype: Any) -> Any:
    """A type that collectives take on any device, and that holds every value of `dtype`."""
    if not dtype.is_floating:
        return tf.int64
    return tf.float64 if dtype == tf.float64 else tf.float32
