"""JAX's format for `Checkpoints`, with orbax. Each array is restored with the sharding of the one that it replaces."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from tfx_k8s_trainer import _storage
from tfx_k8s_trainer.worker._checkpoints import replicas, store


class Format:
    def __init__(self) -> None:
        self._checkpointer = ocp.StandardCheckpointer()

    def save(self, folder: str, state: Any) -> Callable[[], object]:
        self._checkpointer.save(_storage.join(folder, "state"), _arrays(state))
        wait: Callable[[], object] = self._checkpointer.wait_until_finished
        return wait

    def restore(self, folder: str, state: Any) -> Any:
        path, wanted = _storage.join(folder, "state"), _arrays(state)
        saved = self._checkpointer.metadata(path).item_metadata.tree
        store.compare(set(saved), set(wanted))
        for name, array in wanted.items():
            if tuple(saved[name].shape) != array.shape:
                raise store.MisfitError(f"{name} has the shape {tuple(saved[name].shape)}, not {array.shape}")
        restored = self._checkpointer.restore(path, wanted)
        leaves, structure = jax.tree.flatten(state)
        return structure.unflatten([_like(leaf, restored[name]) for leaf, name in zip(leaves, wanted)])

    def weights(self, state: Any) -> replicas.Weights:
        """A pytree does not say which of its arrays are weights, so these are all that hold floats."""
        leaves = {jax.tree_util.keystr(place): leaf for place, leaf in jax.tree_util.tree_flatten_with_path(state)[0]}
        on_devices = [leaf for leaf in leaves.values() if isinstance(leaf, jax.Array)]
        if not on_devices or any(_is_sharded(leaf) for leaf in on_devices):
            return replicas.Weights({})
        arrays = {
            f"state{name}": leaf
            for name, leaf in leaves.items()
            if isinstance(leaf, (jax.Array, np.ndarray))
            and leaf.ndim
            and jax.dtypes.issubdtype(leaf.dtype, np.floating)
        }
        samples = {name: _sample(array) for name, array in replicas.choose(arrays).items()}
        return replicas.Weights(samples, may_hold_buffers=True)


def _is_sharded(array: Any) -> bool:
    """Over several processes."""
    return not array.is_fully_addressable and not array.is_fully_replicated


def _sample(array: Any) -> replicas.WeightSample:
    # This process's own copy: the copies of a replicated array differ if each process made it from its own values.
    own = array.addressable_data(0) if isinstance(array, jax.Array) else array
    values = np.asarray(own[replicas.middle_row(own.shape)]).astype(float)
    return replicas.WeightSample(values.tolist(), array.dtype.itemsize)


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and bool(jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def _arrays(state: Any) -> dict[str, Any]:
    """By their places in the tree. What only this process holds is taken to be the same on all."""
    found = {}
    for place, leaf in jax.tree_util.tree_flatten_with_path(state)[0]:
        array = jax.random.key_data(leaf) if _is_key(leaf) else leaf
        is_global = isinstance(array, jax.Array) and (jax.process_count() == 1 or not array.is_fully_addressable)
        found[f"state{jax.tree_util.keystr(place)}".replace("/", "%2F")] = array if is_global else np.array(array)
    return found


def _like(leaf: Any, array: Any) -> Any:
    if _is_key(leaf):
        return jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf))
    if isinstance(leaf, jax.Array):
        return (
            array if isinstance(array, jax.Array) else jax.device_put(array, leaf.sharding if leaf.committed else None)
        )
    return array if isinstance(leaf, (np.ndarray, np.generic)) else array.item()
