"""The reader's `Source` for TFRecords of tf.Example. `tfrecord` cuts the blocks, and `tf_example` decodes them.

Records stay encoded until a rank has picked its rows.
"""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from tfx_k8s_trainer.worker._data.blocks import BLOCK_BYTES, BlockAccess, Blocks, Index, Part, keep
from tfx_k8s_trainer.worker._data.file_formats import FileFormat
from tfx_k8s_trainer.worker._data.files import File, read_range
from tfx_k8s_trainer.worker._data.formats import tf_example, tfrecord
from tfx_k8s_trainer.worker._data.formats.streams import InflatingStream, Stream
from tfx_k8s_trainer.worker._data.layout import Arrays, Column, Layout, found_late, naming
from tfx_k8s_trainer.worker._data.options import Options
from tfx_k8s_trainer.worker._data.survey import Sample, Survey
from tfx_k8s_trainer.worker._session import note_progress

_ROW_OVERHEAD_BYTES = 64  # a bytes object, and its place in the arrays
_DECODED_BYTES = 600 << 10  # at a time, so that the copies stay in the processor's cache
_MOST_BOOKMARKS = 1024  # in compressed files, however large they are
_NEAR_BLOCKS = 16  # without shuffling, nobody comes back for those that lie further behind
_SLACK_BYTES = 64  # zlib's builds differ in how far they read ahead


class ExampleSource:
    """A block's place is where it ends in its file."""

    def __init__(self, files: list[File], options: Options) -> None:
        self.files = files
        self.indexes: dict[int, Index] = {}
        self.checksum: Callable[[bytes], int] = google_crc32c.value
        self._options = options
        self._bookmarks: dict[int, InflatingStream] = {}  # at the start of runs, by block
        self._cursors: dict[int, InflatingStream] = {}  # where reading last stopped, by block
        self._locks = [threading.Lock() for _ in files]

    def survey(self, least_rows: int) -> Survey:
        survey = Survey(self._options.widths, least_rows)
        for file in self.files:
            for block, count, before in tfrecord.blocks(_stream(file), BLOCK_BYTES):
                note_progress()
                columns = self._columns(file, tfrecord.records(file.path, block, count, before))
                size = len(block) - tfrecord.FRAME_BYTES * count
                memory = max(size, sum(column.values.nbytes for column in columns.values() if column))
                survey.add(Sample(file.path, count, size, memory + _ROW_OVERHEAD_BYTES * count, columns))
                if survey.has_enough() and survey.has_seen(self._options.widths or ()):
                    return survey
        return survey

    def divide(self, row_bytes: int) -> None:
        """TFRecords carry no index."""

    def needs_cache(self, ranks: int) -> bool:
        return any(map(_is_compressed, self.files))

    def variant(self, file: int) -> object:
        return sorted(self._options.widths or ())

    def scan(self, file: int) -> Iterator[Callable[[], Any]]:
        def decode(block: bytes, count: int, before: int) -> Any:
            return self._as_arrow(file, tfrecord.records(self.files[file].path, block, count, before))

        stream, index = _stream(self.files[file]), []
        for block, count, before in tfrecord.blocks(stream, BLOCK_BYTES):
            index.append((count, len(block), stream.position))
            yield functools.partial(decode, block, count, before)
        self.indexes[file] = np.array(index, np.int64).reshape(-1, 3)

    @functools.cached_property
    def blocks(self) -> Blocks:
        return Blocks([self.indexes[file] for file in range(len(self.files))])

    @functools.cached_property
    def access(self) -> BlockAccess:
        """Compressed data can be entered only at a bookmark, so there a run is the stretch between two."""
        blocks = self.blocks
        compressed = np.array([_is_compressed(file) for file in self.files])[blocks.files]
        length = -(-len(blocks) // _MOST_BOOKMARKS)
        opens_a_run = ~compressed | ((np.arange(len(blocks)) - blocks.firsts[blocks.files]) % length == 0)
        return BlockAccess(np.cumsum(opens_a_run) - 1, in_sequence=True, open_runs=self._options.lanes)

    def read(self, number: int) -> list[bytes]:
        blocks = self.blocks
        file, within = blocks.locate(number)
        path, stop = self.files[file].path, int(blocks.places[number])
        if _is_compressed(self.files[file]):
            stream = self._cursors.pop(number, None) or self._stream_at(number)
            stream.expect(stop + _SLACK_BYTES)
            block = stream.read(int(blocks.sizes[number]))
            if number + 1 < blocks.firsts[file + 1]:
                keep(self._cursors, number + 1, stream.bookmark(), 4 * self._options.lanes)
        else:
            block = read_range(path, stop - int(blocks.sizes[number]), stop)
        before = int(blocks.starts[number] - blocks.starts[number - within])
        return tfrecord.records(path, block, int(blocks.rows[number]), before)

    def decoded(self, number: int) -> Any:
        return self._as_arrow(self.blocks.locate(number)[0], self.read(number))

    def pick(self, parts: Sequence[Part], picks: NDArray[Any], layout: Layout) -> _Records:
        return _Records(parts, picks, layout)

    def _stream_at(self, number: int) -> InflatingStream:
        """Inflates from the nearest bookmark on, and leaves new ones as it goes."""
        runs, (file, within) = self.access.runs, self.blocks.locate(number)
        first, opening = number - within, int(runs.searchsorted(runs[number]))
        with self._locks[file]:
            start = next((at for at in range(opening, first, -1) if at in self._bookmarks), first)
            stream = self._bookmarks[start].bookmark() if start > first else InflatingStream(self.files[file])
            for at in range(start, opening):
                note_progress()
                stream.read(int(self.blocks.sizes[at]))
                if runs[at + 1] != runs[at] and (self._options.shuffle or opening - at <= _NEAR_BLOCKS):
                    self._bookmarks[at + 1] = stream.bookmark()
        if opening < number:
            stream.expect(int(self.blocks.places[number - 1]) + _SLACK_BYTES)
        for at in range(opening, number):
            note_progress()
            stream.read(int(self.blocks.sizes[at]))
        return stream

    def _columns(self, file: File, records: list[bytes]) -> dict[str, Column | None]:
        names = self._options.widths
        with naming(file.path):
            return tf_example.columns(records, lambda name: names is None or name in names, {})

    def _as_arrow(self, file: int, records: list[bytes]) -> Any:
        from tfx_k8s_trainer.worker._data import arrow_rows

        return arrow_rows.record_batch(self._columns(self.files[file], records))


class _Records:
    def __init__(self, parts: Sequence[Part], picks: NDArray[Any], layout: Layout) -> None:
        records = itertools.chain.from_iterable(part.block[part.start : part.stop] for part in parts)
        self._records = np.fromiter(records, object, sum(part.stop - part.start for part in parts))[picks]
        self._layout = layout

    def arrays(self, chunk: slice) -> Arrays:
        records = self._records[chunk].tolist()
        size = max(1, _DECODED_BYTES * len(records) // max(1, sum(map(len, records))))
        if 2 * size > len(records):
            return self._decoded(records)
        lots = [self._decoded(records[start : start + size]) for start in range(0, len(records), size)]
        return {key: np.concatenate([lot[key] for lot in lots]) for key in lots[0]}

    def _decoded(self, records: list[bytes]) -> Arrays:
        layout = self._layout
        columns = tf_example.columns(
            records, lambda name: name in layout.features or layout.unexpected(name), layout.features
        )
        for name, column in columns.items():
            if column and len(column.values) and layout.unexpected(name):
                raise found_late(name)
        arrays = {}
        for name in layout.features:
            arrays.update(layout.fit(name, layout.conformed(name, columns.get(name), len(records))))
        return arrays


def _is_compressed(file: File) -> bool:
    return file.format == FileFormat.COMPRESSED_TFRECORD


def _stream(file: File) -> Stream:
    return InflatingStream(file) if _is_compressed(file) else Stream(file)
