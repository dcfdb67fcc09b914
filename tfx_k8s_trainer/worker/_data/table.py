"""Reads any range of rows of the files: as batches for a model, and as the columns are stored.

The prediction task reads its input through it. The Evaluator calls `first_features` in the driver, to check labels.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from tfx_k8s_trainer.worker._context import context
from tfx_k8s_trainer.worker._data import api, arrow_rows, files
from tfx_k8s_trainer.worker._data.blocks import Part
from tfx_k8s_trainer.worker._data.cache import building
from tfx_k8s_trainer.worker._data.formats import sources
from tfx_k8s_trainer.worker._data.layout import Arrays, Column, DataError
from tfx_k8s_trainer.worker._data.options import Features, widths_of


def first_features(patterns: list[str]) -> Collection[str]:
    """Those that have a value in the first rows."""
    _, survey = sources.surveyed(files.find(patterns), api.with_defaults("", patterns, 1, {}))
    return survey.layout(lengths=False).features.keys()


class Table:
    """`features` make up the batches, and `columns` are read as stored. None stands for all."""

    def __init__(self, patterns: list[str], features: Features, columns: list[str] | None) -> None:
        found, options = files.find(patterns), api.with_defaults("", patterns, 1, {"features": features})
        self._source, survey = sources.surveyed(found, options)
        self._layout, self._columns = survey.layout(lengths=False), columns
        if columns:  # this finds a misspelt name, and the fields of a struct
            _, of_columns = sources.surveyed(found, options._replace(widths=widths_of(columns)))
            self._columns = list(of_columns.layout(lengths=False).features)
        if options.widths and columns != []:
            both = widths_of(columns and [*options.widths, *columns])
            self._source, survey = sources.surveyed(found, options._replace(widths=both))

        source, me = self._source, context()
        source.divide(survey.memory // survey.rows)
        building.prepare(source, False, me.world_size, me.rank, me.world_size)  # one pass gains nothing from a cache
        self.rows = int(source.blocks.starts[-1])
        self.row_bytes = max(survey.memory // survey.rows, int(source.blocks.sizes.sum()) // self.rows)
        self.identity = files.digest(*(file.identity for file in found))
        self._last: tuple[int, Any] = (-1, None)

    def read(self, rows: range) -> list[Part]:
        """Quickest if it follows the stretch that was read before."""
        starts, parts = self._source.blocks.starts, []
        for number in range(int(starts.searchsorted(rows.start, "right")) - 1, int(starts.searchsorted(rows.stop))):
            if self._last[0] != number:
                self._last = number, self._source.decoded(number)
            first, stop = starts[number : number + 2].tolist()
            parts.append(Part(number, self._last[1], max(rows.start, first) - first, min(rows.stop, stop) - first))
        return parts

    def batches(self, parts: list[Part], size: int) -> Iterator[tuple[int, Arrays]]:
        """Each with its number of rows."""
        count = sum(part.stop - part.start for part in parts)
        with self._blaming(parts):
            rows = arrow_rows.ArrowRows(parts, np.arange(count), self._layout)
            for start in range(0, count, size):
                yield min(size, count - start), rows.arrays(slice(start, start + size))

    def columns(self, part: Part) -> dict[str, Column]:
        """Neither padded nor cut. One that has no value in the block may be left out."""
        stored = pa.Table.from_batches([part.block.slice(part.start, part.stop - part.start)])
        names = [name for name in stored.schema.names if self._columns is None or name in self._columns]
        return {name: arrow_rows.column(stored[name]) for name in names}

    def place(self, part: Part, row: int) -> str:
        """For a message."""
        blocks = self._source.blocks
        file, within = blocks.locate(part.number)
        before = int(blocks.starts[part.number] - blocks.starts[part.number - within])
        return f"row {before + part.start + row + 1:,} of {self._source.files[file].path}"

    @contextlib.contextmanager
    def _blaming(self, parts: list[Part]) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            raise ValueError(f"At or soon after {self.place(parts[0], 0)}: {error}") from None
