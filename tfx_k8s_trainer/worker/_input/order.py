"""Which rows make up each step. Nothing here depends on the number of ranks until `share` picks from it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfx_k8s_trainer.worker._input.layout import Arrays
from tfx_k8s_trainer.worker._input.options import Options
from tfx_k8s_trainer.worker._session import note_progress

# Handed on at a time, and so also how far a rank reads ahead. Never less than one step.
_BLOCK_ROWS = 2048
_BLOCK_BYTES = 1 << 20


class Rows:
    """Rows in whatever arrays their format needs, and the memory that each row takes."""

    def __init__(self, arrays: Arrays, sizes: NDArray[Any]) -> None:
        self.arrays = arrays
        self.sizes = sizes

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: slice | NDArray[Any]) -> Rows:
        return Rows({name: array[index] for name, array in self.arrays.items()}, self.sizes[index])

    @staticmethod
    def join(parts: Sequence[Rows]) -> Rows:
        arrays = {name: np.concatenate([part.arrays[name] for part in parts]) for name in parts[0].arrays}
        return Rows(arrays, np.concatenate([part.sizes for part in parts]))


class Steps(NamedTuple):
    """Consecutive global batches. Only an epoch's last can lack rows."""

    first: int
    rows: Rows


def steps(files: int, read: Callable[[int], Iterable[Rows]], options: Options) -> Iterator[Steps]:
    """Every step from about `start_step` on. `read` gives the rows of a file, by its number."""
    epoch = step = 0
    while options.epochs is None or epoch < options.epochs:
        random = np.random.default_rng([options.seed, epoch])
        order = random.permutation(files).tolist() if options.shuffle else range(files)
        chunks: Iterable[Rows] = itertools.chain.from_iterable(map(read, order))
        if options.shuffle:
            chunks = _shuffled(chunks, options.shuffle_bytes, random)
        epoch_start = step
        for rows in _whole_batches(chunks, options.batch_size, options.drop_remainder):
            yield Steps(step, rows)
            step += _count(rows, options.batch_size)
        if step == epoch_start:
            raise ValueError(f"The files {options.patterns} no longer fill a batch. They must not change during a run.")
        # All epochs have as many steps, so those before start_step need no reading.
        skipped = max(options.start_step - step, 0) // (step - epoch_start)
        epoch, step = epoch + 1 + skipped, step + skipped * (step - epoch_start)


def share(
    all_steps: Iterable[Steps], batch_size: int, wanted: range, rank: int, world_size: int
) -> Iterator[tuple[Rows, NDArray[Any]]]:
    """The rank's rows of the wanted steps, several steps at a time, and which of those rows are not repeats."""
    size = batch_size // world_size
    own = np.arange(rank * size, (rank + 1) * size)
    for first, rows in all_steps:
        numbers = [number for number in range(_count(rows, batch_size)) if first + number in wanted]
        if first < wanted.start:
            note_progress()  # skipping to start_step is not a stall
        block = max(1, min(_BLOCK_ROWS, int(_BLOCK_BYTES / rows.sizes.mean())) // size)
        for start in range(0, len(numbers), block):
            index = (np.array(numbers[start : start + block])[:, None] * batch_size + own).ravel()
            yield rows[index % len(rows)], index < len(rows)


def _count(rows: Rows, batch_size: int) -> int:
    return -(-len(rows) // batch_size)


def _shuffled(chunks: Iterable[Rows], buffer_bytes: int, random: np.random.Generator) -> Iterator[Rows]:
    """Each time the buffer is full, a random half of it leaves."""
    held: list[Rows] = []
    size = 0
    for chunk in chunks:
        held.append(chunk)
        size += int(chunk.sizes.sum())
        if size >= buffer_bytes:
            rows = Rows.join(held)
            staying, leaving = np.split(random.permutation(len(rows)), [len(rows) // 2])
            held, rows = [rows[staying]], rows[leaving]
            size = int(held[0].sizes.sum())
            yield rows
    if held:
        rows = Rows.join(held)
        held.clear()
        yield rows[random.permutation(len(rows))]


def _whole_batches(chunks: Iterable[Rows], batch_size: int, drop_remainder: bool) -> Iterator[Rows]:
    held: list[Rows] = []
    count = 0
    for chunk in chunks:
        held.append(chunk)
        count += len(chunk)
        if count >= batch_size:
            rows = Rows.join(held)
            whole, count = count - count % batch_size, count % batch_size
            held = [rows[np.arange(whole, len(rows))]]  # a copy, as a slice would keep all the rows alive
            yield rows[:whole]
    if count and not drop_remainder:
        yield Rows.join(held)
