"""Observes whether a PyTorch DataLoader's dataset or collate function draws from the global random generators.

Such batches depend on all that was read before them, so the callbacks for transformers and Lightning ask.
"""

from __future__ import annotations

import functools
import mmap
import multiprocessing
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils import fetch

from tfx_k8s_trainer.worker._data.adapters.for_torch import Dataset

_has_drawn = mmap.mmap(-1, 1)  # shared with the loaders' forked workers


def watch() -> None:
    """Anew, before a loader starts its workers."""
    _has_drawn[0] = 0
    _patch_fetchers()


@functools.cache
def _patch_fetchers() -> None:
    for fetcher in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
        fetcher.fetch = _watched(fetcher.fetch)


def note_draw() -> None:
    _has_drawn[0] = 1


def may_draw(loaders: list[Any]) -> bool:
    return bool(_has_drawn[0]) or any(map(_is_unseen, loaders))


def renew_workers(loaders: list[Any]) -> None:
    """Before a pass. Persistent workers would carry their generators over from the last, which a restart cannot."""
    if may_draw(loaders):
        for loader in loaders:
            if getattr(loader, "persistent_workers", False):
                loader._iterator = None


def has_kept_workers(loader: Any) -> bool:
    return getattr(loader, "_iterator", None) is not None and bool(getattr(loader, "persistent_workers", False))


def start_workers(loader: Any) -> None:
    """Before the generators are restored. It draws a seed, which a run that had kept its workers would not."""
    iter(loader)


def _is_unseen(loader: Any) -> bool:
    if not getattr(loader, "num_workers", 0) or _is_ours(loader.dataset):
        return False
    starter = loader.multiprocessing_context or multiprocessing
    return bool(starter.get_start_method() != "fork")


def _is_ours(dataset: Any) -> bool:
    """Which, in a loader's worker, seeds the generators for each batch."""
    return isinstance(getattr(dataset, "dataset", dataset), Dataset)


def _watched(stock: Callable[..., Any]) -> Callable[..., Any]:
    def fetch_batch(fetcher: Any, indexes: Any) -> Any:
        if _has_drawn[0] or (torch.utils.data.get_worker_info() and _is_ours(fetcher.dataset)):
            return stock(fetcher, indexes)
        before = _states()
        batch = stock(fetcher, indexes)
        if _states() != before:
            note_draw()
        return batch

    return fetch_batch


def _states() -> tuple[object, ...]:
    of_numpy = np.random.get_state(legacy=False)  # noqa: NPY002
    numbers = [np.asarray(part).tobytes() for part in of_numpy["state"].values()]
    return random.getstate(), numbers, torch.get_rng_state().numpy().tobytes()
