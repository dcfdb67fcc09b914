"""orbax. Each array is restored with the sharding of the one whose place it takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from tfx_k8s_trainer import _storage
from tfx_k8s_trainer.worker._checkpoints import store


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
