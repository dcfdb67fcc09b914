"""Puts files, order and layout together into one rank's batches."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np

from tfx_k8s_trainer.worker._input import files, order
from tfx_k8s_trainer.worker._input.files import Format
from tfx_k8s_trainer.worker._input.layout import MASK, Arrays, Layout, Sample, infer
from tfx_k8s_trainer.worker._input.options import Options, require
from tfx_k8s_trainer.worker._session import note_progress


class Source(Protocol):
    """A module that reads one format."""

    def samples(self, path: str, names: Collection[str] | None) -> Iterator[Sample]:
        """The file's columns as they are, to derive a layout from."""

    def rows(self, path: str, layout: Layout) -> Iterator[order.Rows]:
        """The file's rows, with as little work done on them as possible."""

    def decode(self, block: order.Rows, layout: Layout) -> Arrays:
        """Does the rest of the work, on one rank's rows."""


class Reader:
    """Checks the start of the data when it is made, so that most mistakes show at the user's call."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._paths = files.find(options.patterns)
        self._first = next((path for path in self._paths if files.format_of(path) != Format.EMPTY), self._paths[0])
        self._format = files.format_of(self._first)
        self._source = _source(self._format)

        least_rows = options.batch_size if options.drop_remainder else 1
        self._layout, rows = infer(self._samples(), options.widths, options.lengths, least_rows)
        where = ", ".join(options.patterns[:3]) + (", ..." if options.patterns[3:] else "")
        if not rows:
            raise ValueError(f"There are no rows in {where}. Check the component that wrote this split.")
        if rows < least_rows:
            raise ValueError(
                f"There are {rows} rows in {where}, fewer than one batch of {options.batch_size}. "
                "Lower batch_size, or pass drop_remainder=False."
            )
        if not options.drop_remainder and MASK in self._layout.features:
            raise ValueError(f"The data has a feature {MASK!r} already. Leave it out of features.")

    def signature(self) -> dict[str, tuple[np.dtype[Any], tuple[int, ...]]]:
        mask = {} if self._options.drop_remainder else {MASK: (np.dtype(bool), ())}
        return {**self._layout.signature(), **mask}

    def share(self, rank: int, world_size: int) -> Iterator[Arrays]:
        # A generator, so this runs in the process that iterates: a DataLoader may have forked since the call.
        loader, loaders = _place_in_data_loader()
        wanted = range(self._options.start_step + loader, sys.maxsize, loaders)
        blocks = self._blocks(wanted, rank, world_size)
        size = self._options.batch_size // world_size
        for block in _ahead(blocks) if self._options.prefetch else blocks:
            for start in range(0, len(next(iter(block.values()))), size):
                note_progress()
                yield {name: array[start : start + size] for name, array in block.items()}

    def _blocks(self, wanted: range, rank: int, world_size: int) -> Iterator[Arrays]:
        steps = order.steps(len(self._paths), self._rows, self._options)
        for rows, real in order.share(steps, self._options.batch_size, wanted, rank, world_size):
            block = self._source.decode(rows, self._layout)
            yield block if self._options.drop_remainder else {**block, MASK: real}

    def _samples(self) -> Iterator[Sample]:
        for path in filter(self._has_content, self._paths):
            for sample in self._source.samples(path, self._options.widths):
                note_progress()
                yield sample

    def _rows(self, number: int) -> Iterator[order.Rows]:
        if self._has_content(self._paths[number]):
            yield from self._source.rows(self._paths[number], self._layout)

    def _has_content(self, path: str) -> bool:
        found = files.format_of(path)
        if found not in (self._format, Format.EMPTY):
            parquet, other = (path, self._first) if found == Format.PARQUET else (self._first, path)
            raise ValueError(f"{parquet} is Parquet and {other} is not. Give worker.batches files of one format.")
        return found != Format.EMPTY


def _source(file_format: Format) -> Source:
    if file_format == Format.PARQUET:
        require("Reading Parquet", {"pyarrow.parquet": "pyarrow"})
        from tfx_k8s_trainer.worker._input import parquet_source

        return parquet_source
    require("Reading TFRecords", {"google.protobuf.message_factory": "protobuf", "google_crc32c": "google-crc32c"})
    from tfx_k8s_trainer.worker._input import example_source

    return example_source


def _place_in_data_loader() -> tuple[int, int]:
    """A PyTorch DataLoader asks its workers in turn, so if they take turns too, the order of steps is kept."""
    torch_data = sys.modules.get("torch.utils.data")
    info = torch_data.get_worker_info() if torch_data else None
    return (info.id, info.num_workers) if info else (0, 1)


def _ahead(blocks: Iterator[Arrays]) -> Iterator[Arrays]:
    """Reads the next block while the caller works on this one."""
    thread = ThreadPoolExecutor(1, thread_name_prefix="worker.batches")
    try:
        coming = thread.submit(next, blocks, None)
        while (block := coming.result()) is not None:
            coming = thread.submit(next, blocks, None)
            yield block
    finally:
        thread.shutdown(wait=False)
