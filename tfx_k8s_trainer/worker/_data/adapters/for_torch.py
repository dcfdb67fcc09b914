"""Wraps the reader in a PyTorch dataset, for `worker.torch_dataset`. Each pass over it is the next epoch."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tfx_k8s_trainer.worker._data import consumers
from tfx_k8s_trainer.worker._data.layout import Arrays
from tfx_k8s_trainer.worker._data.options import Options
from tfx_k8s_trainer.worker._data.reader import Reader

_MOST_LOADER_WORKERS = 1024


class Dataset(torch.utils.data.IterableDataset):  # type: ignore[misc]
    def __init__(
        self, options: Options, rank: int, world_size: int, map_fn: Callable[[Arrays], Any] | None, rows: bool
    ) -> None:
        self._options, self._rank, self._world_size, self._map_fn, self._rows = options, rank, world_size, map_fn, rows
        self._readers = {os.getpid(): Reader(options)}
        self._sharder: consumers.Sharder | None = None
        # A loader's workers get a new copy of the dataset for each pass, so the count is in shared memory.
        # Each worker advances only its own entries, and so none can see the next epoch too soon.
        self._epochs = torch.zeros(_MOST_LOADER_WORKERS, dtype=torch.int64).share_memory_()
        self.set_epoch(options.start_step // self._reader().steps_per_epoch)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass, counting from 0."""
        self._epochs.fill_(epoch)

    def __len__(self) -> int:
        """Of a whole epoch."""
        shares = self._reader().steps_per_epoch * (self._world_size if consumers.sharder() else 1)
        return shares * (self._options.batch_size // self._world_size if self._rows else 1)

    def __iter__(self) -> Iterator[Any]:
        loader, loaders = consumers.loader_worker()
        epoch = int(self._epochs[loader])
        self._epochs[loader::loaders] = epoch + 1
        items = self._reader().share(self._rank, self._world_size, epoch, self._sharder)
        if self._rows:
            items = (dict(zip(batch, row)) for batch in items for row in zip(*batch.values()))
        return items if self._map_fn is None else map(self._map_fn, items)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker cannot see who started it."""
        return {**self.__dict__, "_readers": {}, "_sharder": consumers.sharder()}

    def _reader(self) -> Reader:
        """One for each process, as a fork may have caught the parent's threads holding a lock."""
        if os.getpid() not in self._readers:
            self._readers[os.getpid()] = Reader(self._options)
        return self._readers[os.getpid()]
