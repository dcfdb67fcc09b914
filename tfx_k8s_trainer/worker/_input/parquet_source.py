"""Parquet as a source of rows. Columns decode so quickly that every rank decodes them whole."""

from __future__ import annotations

import io
from collections.abc import Callable, Collection, Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tfx_k8s_trainer import _storage
from tfx_k8s_trainer.worker._input.files import damaged
from tfx_k8s_trainer.worker._input.layout import Arrays, Column, DataError, Layout, Sample
from tfx_k8s_trainer.worker._input.order import Rows

_CHUNK_BYTES = 1 << 20
_MAX_CHUNK_ROWS = 4096  # the file's sizes are those of encoded data, which can be far smaller
_OBJECT_BYTES = 40


def samples(path: str, names: Collection[str] | None) -> Iterator[Sample]:
    for chunk, all_names in _chunks(path, lambda found: [name for name in found if names is None or name in names]):
        yield Sample(path, chunk.num_rows, chunk.nbytes, {**dict.fromkeys(all_names), **_columns(path, chunk)})


def rows(path: str, layout: Layout) -> Iterator[Rows]:
    def choose(found: list[str]) -> list[str]:
        return [name for name in found if name in layout.features] + layout.unexpected(found)

    for chunk, _ in _chunks(path, choose):
        columns = _columns(path, chunk)
        for name in layout.unexpected(columns):
            if columns[name] is not None:
                layout.leave_out(name)
        try:
            arrays = layout.fit(columns, chunk.num_rows)
        except DataError as error:
            raise ValueError(f"{path}: {error}") from None
        size = sum(array.nbytes for array in arrays.values())
        for column in columns.values():
            if column is not None and column.values.dtype.kind == "O":
                size += sum(map(len, column.values)) + _OBJECT_BYTES * len(column.values)
        yield Rows(arrays, np.full(chunk.num_rows, size // chunk.num_rows))


def decode(block: Rows, layout: Layout) -> Arrays:
    return block.arrays


def _chunks(path: str, choose: Callable[[list[str]], list[str]]) -> Iterator[tuple[Any, list[str]]]:
    """The chosen columns, some rows at a time, with the names of all columns."""
    with _storage.open_file(path) as file:
        try:
            source = file if isinstance(file, io.IOBase) else _StandardFile(file, _storage.size(path))
            parquet = pq.ParquetFile(source, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True)
            names, metadata = parquet.schema_arrow.names, parquet.metadata
            for number in range(metadata.num_row_groups):
                group = metadata.row_group(number)
                size = min(max(_CHUNK_BYTES * group.num_rows // max(group.total_byte_size, 1), 1), _MAX_CHUNK_ROWS)
                count = 0
                for chunk in parquet.iter_batches(size, [number], choose(names), use_threads=False):
                    count += chunk.num_rows
                    if chunk.num_rows:
                        yield chunk, names
                if count != group.num_rows:
                    raise damaged(path, f"row group {number} has {count} of its {group.num_rows} rows")
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise damaged(path, f"pyarrow says {str(error).strip()!r}") from error


def _columns(path: str, chunk: Any) -> dict[str, Column | None]:
    return {name: _column(path, name, array) for name, array in zip(chunk.schema.names, chunk.columns)}


def _column(path: str, name: str, array: Any) -> Column | None:
    kind, types = array.type, pa.types
    if isinstance(kind, pa.BaseExtensionType):
        array, kind = array.storage, kind.storage_type
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        lengths, values = pc.list_value_length(array).fill_null(0).to_numpy(), array.flatten()
    else:
        lengths, values = array.is_valid().to_numpy(zero_copy_only=False).astype(np.int32), array.drop_null()
    if types.is_dictionary(values.type):
        values = values.dictionary_decode()

    kind = values.type
    padding: Any = 0
    if types.is_null(kind):
        return None
    if types.is_temporal(kind):
        values = values.view(pa.int64() if kind.bit_width == 64 else pa.int32())
    elif types.is_decimal(kind) or types.is_floating(kind):
        values, padding = values.cast(pa.float64()) if types.is_decimal(kind) else values, None  # nulls become NaN
    elif types.is_boolean(kind):
        padding = False
    elif kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()) or types.is_fixed_size_binary(kind):
        values, padding = values.cast(pa.large_binary()), b""
    elif not types.is_integer(kind):
        raise ValueError(
            f"{path}: {name!r} is a {array.type}, and worker.batches reads only single values and flat lists. "
            "Name the other columns in features."
        )
    if values.null_count and padding is not None:
        values = values.fill_null(padding)
    return Column(values.to_numpy(zero_copy_only=False), lengths)


class _StandardFile(io.RawIOBase):
    """TensorFlow's file objects lack some of what pyarrow asks of a file."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file = file
        self._size = size

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        return self._file.read(size)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._file.seek(offset + (0, self.tell(), self._size)[whence])
        return self.tell()

    def tell(self) -> int:
        return self._file.tell()
