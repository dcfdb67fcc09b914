"""Tells the reader which rows make up each step. It is arithmetic on row counts: nothing is read or replayed.

To shuffle, an epoch cuts the data into equal **lanes**, and each lane passes through its blocks in a random order.
Every lane fills fixed places of every global batch, so a batch draws on all of the data even if that is sorted, and a
rank reads only the lanes that fill its places. Rows are mixed within a **window** of consecutive steps.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfx_k8s_trainer.worker._data.blocks import BlockAccess
from tfx_k8s_trainer.worker._data.options import Options

_UNSHUFFLED_WINDOW_BYTES = 8 << 20
_MOST_WINDOWS_AT_ONCE = 8  # a rank's part of one window can be too little to hide the latency of storage


class Selection(NamedTuple):
    """A rank's rows for some steps: parts of blocks, and where each row is when those are put end to end."""

    parts: list[list[int]]  # block, start, stop
    picks: NDArray[Any]
    real: NDArray[Any]  # false for rows that only fill up the last batch


class Order:
    def __init__(self, starts: NDArray[Any], access: BlockAccess, row_bytes: int, options: Options) -> None:
        self._starts, self._access, self._options = starts, access, options
        self._rows, self._batch = int(starts[-1]), options.batch_size
        self.drops_remainder = options.drop_remainder
        self._whole_steps, remainder = divmod(self._rows, self._batch)
        self.steps_per_epoch = self._whole_steps + bool(remainder and not options.drop_remainder)
        # One window is being fetched while another is used.
        window_bytes = options.shuffle_bytes // 2 if options.shuffle else _UNSHUFFLED_WINDOW_BYTES
        self._window_steps = max(1, window_bytes // (row_bytes * self._batch))

    def selections(self, steps: range, places: range) -> Iterator[Selection]:
        """The rows at these places of the global batch, for these steps."""
        at_once = min(self._batch // len(places), _MOST_WINDOWS_AT_ONCE) if self._options.shuffle else 1
        while steps:
            number, first = divmod(steps[0], self.steps_per_epoch)
            epoch = self._epoch(number)
            wanted = range(first, min(self.steps_per_epoch, steps.stop - number * self.steps_per_epoch), steps.step)
            steps = steps[len(wanted) :]
            while wanted:
                windows: list[tuple[NDArray[Any], ...]] = []
                while wanted and len(windows) < at_once:
                    span = self._window_of(wanted[0])
                    these = range(wanted[0], min(span.stop, wanted.stop), wanted.step)
                    wanted = wanted[len(these) :]
                    windows.append(self._window(epoch, span, these, places))
                yield _selection(windows)

    def _epoch(self, number: int) -> _Stored | _Lanes:
        if not self._options.shuffle:
            return _Stored(self._starts)
        return _Lanes(self._starts, self._access, self._options, number)

    def _window_of(self, step: int) -> range:
        if step == self._whole_steps:
            return range(step, step + 1)
        first = step - step % self._window_steps
        return range(first, min(first + self._window_steps, self._whole_steps))

    def _window(self, epoch: _Stored | _Lanes, span: range, steps: range, places: range) -> tuple[NDArray[Any], ...]:
        first, own = span.start * self._batch, np.arange(places.start, places.stop)
        if span.start == self._whole_steps:
            left = self._rows - first
            parts, grid = epoch.remainder(first, self._rows)
            return parts, grid[own % left], own < left
        parts, grid = epoch.window(span, self._batch, places)
        picks = grid[steps.start - span.start : steps.stop - span.start : steps.step].ravel()
        return parts, picks, np.ones(len(picks), bool)


class _Path:
    """Slices of blocks in some order, as one sequence of rows."""

    def __init__(self, blocks: NDArray[Any], offsets: NDArray[Any], lengths: NDArray[Any]) -> None:
        self._blocks, self._offsets = blocks, offsets
        self._edges = np.concatenate([[0], np.cumsum(lengths)])

    def parts(self, starts: NDArray[Any], stops: NDArray[Any]) -> NDArray[Any]:
        """The block, start and stop of each part of these stretches of the sequence."""
        starts, stops = starts[starts < stops], stops[starts < stops]
        firsts = self._edges.searchsorted(starts, "right") - 1
        counts = self._edges.searchsorted(stops) - firsts
        slices = np.arange(counts.sum()) + np.repeat(firsts - np.cumsum(counts) + counts, counts)
        shift = self._offsets[slices] - self._edges[slices]
        begin = np.maximum(self._edges[slices], np.repeat(starts, counts))
        end = np.minimum(self._edges[slices + 1], np.repeat(stops, counts))
        return np.stack([self._blocks[slices], begin + shift, end + shift], axis=1)


class _Stored:
    """An epoch in the order of the files."""

    def __init__(self, starts: NDArray[Any]) -> None:
        lengths = np.diff(starts)
        self._path = _Path(np.arange(len(lengths)), np.zeros_like(lengths), lengths)

    def window(self, span: range, batch: int, places: range) -> tuple[NDArray[Any], NDArray[Any]]:
        """Parts of blocks, and for each step and place the number of a row of theirs."""
        parts, rows = self.remainder(span.start * batch, span.stop * batch)
        return parts, rows.reshape(len(span), batch)[:, places.start : places.stop]

    def remainder(self, start: int, stop: int) -> tuple[NDArray[Any], NDArray[Any]]:
        return self._path.parts(np.array([start]), np.array([stop])), np.arange(stop - start)


class _Lanes:
    """A shuffled epoch.

    The places of a batch are cut into bands, and each band is fed by its own lanes: by one, unless the batch has
    fewer places than there are lanes. Rows are mixed within cells, which are the bands or parts of them. Neither
    depends on the number of ranks.
    """

    def __init__(self, starts: NDArray[Any], access: BlockAccess, options: Options, epoch: int) -> None:
        self._seed, self._batch = [options.seed, epoch], options.batch_size
        bands = min(self._batch, access.open_runs)
        self._bands, self._cells = (_cut(self._batch, min(self._batch, n)) for n in (bands, options.lanes))
        self._per_band = -(-access.open_runs // bands)

        random = np.random.PCG64([*self._seed, 0])  # raw bits, as only those are the same in every NumPy
        rows, sizes = int(starts[-1]), self._taken(int(starts[-1])).ravel()
        self._origins = (np.cumsum(sizes) - sizes).reshape(bands, -1)
        turn = int(random.random_raw()) % rows  # moves the lanes' borders, and so the rows that an epoch leaves out
        lanes = np.argsort(random.random_raw(len(sizes)), kind="stable")
        borders = np.cumsum(sizes[lanes]) - sizes[lanes]
        cuts = np.union1d((starts[:-1] - turn) % rows, borders[borders < rows])
        firsts = (cuts + turn) % rows
        blocks = starts.searchsorted(firsts, "right") - 1
        in_run = cuts if access.in_sequence else random.random_raw(len(cuts))
        of_run = random.random_raw(int(access.runs[-1]) + 1)[access.runs[blocks]]
        path = np.lexsort((in_run, of_run, lanes[borders.searchsorted(cuts, "right") - 1]))
        self._path = _Path(blocks[path], (firsts - starts[blocks])[path], np.diff(cuts, append=rows)[path])

    def window(self, span: range, batch: int, places: range) -> tuple[NDArray[Any], NDArray[Any]]:
        bands, cells = (edges[_covering(edges, places)] for edges in (self._bands, self._cells))
        own = slice(*self._bands.searchsorted(bands[[0, -1]]))
        starts, stops = ((self._origins + self._taken(step * batch))[own].ravel() for step in (span.start, span.stop))
        steps = len(span)
        random = np.random.PCG64([*self._seed, 1 + span.start])
        random.advance(int(cells[0]) * steps)
        keys = _keys(random, int(cells[-1] - cells[0]) * steps)
        columns = np.split(keys, (cells[1:-1] - cells[0]) * steps)
        for column in columns:
            column.sort()
        grid = _rows_of(np.hstack([column.reshape(steps, -1) for column in columns]))
        grid += (cells[0] - bands[0]) * steps
        return self._path.parts(starts, stops), grid[:, places.start - cells[0] : places.stop - cells[0]]

    def remainder(self, start: int, stop: int) -> tuple[NDArray[Any], NDArray[Any]]:
        starts, stops = ((self._origins + self._taken(rows)).ravel() for rows in (start, stop))
        keys = _keys(np.random.PCG64([*self._seed, 1 + start // self._batch]), stop - start)
        return self._path.parts(starts, stops), _rows_of(np.sort(keys))

    def _taken(self, rows: int) -> NDArray[Any]:
        """How many of the epoch's first rows come from each lane, by band."""
        steps, remainder = divmod(rows, self._batch)
        by_band = steps * np.diff(self._bands) + np.diff(self._bands * remainder // self._batch)
        taken: NDArray[Any] = (by_band[:, None] + np.arange(self._per_band)) // self._per_band
        return taken


def _cut(size: int, parts: int) -> NDArray[Any]:
    return np.arange(parts + 1) * size // parts


def _covering(edges: NDArray[Any], places: range) -> slice:
    return slice(edges.searchsorted(places.start, "right") - 1, edges.searchsorted(places.stop) + 1)


def _keys(random: np.random.PCG64, count: int) -> NDArray[Any]:
    """Random in their upper half and counting in their lower, so that sorting them shuffles the count."""
    keys: NDArray[Any] = random.random_raw(count) << np.uint64(32) | np.arange(count, dtype=np.uint64)
    return keys


def _rows_of(keys: NDArray[Any]) -> NDArray[Any]:
    return keys.astype(np.uint32).astype(np.intp)


def _selection(windows: list[tuple[NDArray[Any], ...]]) -> Selection:
    """Joins the windows, and leaves out the parts from which nothing is picked."""
    totals = np.cumsum([0, *((parts[:, 2] - parts[:, 1]).sum() for parts, _, _ in windows)])
    picks = np.concatenate([picks + total for (_, picks, _), total in zip(windows, totals)])
    parts, real = (np.concatenate([each[field] for each in windows]) for field in (0, 2))
    lengths = parts[:, 2] - parts[:, 1]
    part_of = np.repeat(np.arange(len(parts)), lengths)[picks]
    used = np.bincount(part_of, minlength=len(parts)) > 0
    if not used.all():
        picks -= np.cumsum(lengths * ~used)[part_of]
    return Selection(parts[used].tolist(), picks, real)
