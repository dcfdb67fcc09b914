"""Wraps the reader in a PyTorch dataset, for `worker.torch_dataset`. Each pass over it is the next epoch."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tfx_k8s_trainer.worker._data import consumers, positions
from tfx_k8s_trainer.worker._data.adapters.torch_passes import Passes
from tfx_k8s_trainer.worker._data.adapters.torch_seed_draw import SeedDraw
from tfx_k8s_trainer.worker._data.layout import Arrays
from tfx_k8s_trainer.worker._data.options import Options
from tfx_k8s_trainer.worker._data.reader import Reader


class Dataset(torch.utils.data.IterableDataset):  # type: ignore[misc]
    def __init__(
        self, options: Options, rank: int, world_size: int, map_fn: Callable[[Arrays], Any] | None, rows: bool
    ) -> None:
        self._options, self._rank, self._world_size, self._map_fn, self._rows = options, rank, world_size, map_fn, rows
        self._readers = {os.getpid(): Reader(options)}
        self._sharder: consumers.Sharder | None = None
        self.passes = Passes(options.start_step, self._reader().steps_per_epoch)
        positions.watch(self.passes)
        self._seed_draw: SeedDraw | None = None
        if positions.training.restored_step and options.start_step:
            self._seed_draw = SeedDraw(is_within_epoch=options.start_step % self._reader().steps_per_epoch > 0)

    @property
    def start_step(self) -> int:
        return self._options.start_step

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass, counting from 0."""
        self.passes.choose(epoch)

    def is_batched_by(self, loader: Any) -> bool:
        """Whether each batch of that loader is one of ours."""
        size = self._options.batch_size // self._world_size if self._rows else None
        return bool(getattr(loader, "batch_size", None) == size)

    def __len__(self) -> int:
        """Of a whole epoch."""
        shares = self._reader().steps_per_epoch * (self._world_size if consumers.sharder() else 1)
        return shares * (self._options.batch_size // self._world_size if self._rows else 1)

    def __iter__(self) -> Iterator[Any]:
        self._take_back_seed_draw()
        number, steps = self.passes.begin()
        batches = self._reader().share(self._rank, self._world_size, steps, self._sharder)
        items: Iterator[Any] = self.passes.counted(number, steps, batches)
        if self._rows:
            items = (dict(zip(batch, row)) for batch in items for row in zip(*batch.values()))
        return items if self._map_fn is None else map(self._map_fn, items)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker cannot see who started it, nor how that process trains."""
        self._take_back_seed_draw()
        training = (os.getpid(), positions.training.restored_step, positions.training.ignores_start_step)
        return {**self.__dict__, "_readers": {}, "_sharder": consumers.sharder(), "training": training}

    def __setstate__(self, state: dict[str, Any]) -> None:
        sender, restored_step, ignores_start_step = state.pop("training")
        self.__dict__.update(state)
        if sender != os.getpid():
            positions.training.restored_step = restored_step
            positions.training.ignores_start_step = ignores_start_step

    def _take_back_seed_draw(self) -> None:
        if self._seed_draw:
            self._seed_draw.take_back()

    def _reader(self) -> Reader:
        """One for each process, as a fork may have caught the parent's threads holding a lock."""
        if os.getpid() not in self._readers:
            self._readers[os.getpid()] = Reader(self._options)
        return self._readers[os.getpid()]
