"""Splits a TFRecord file into its records, verifying every checksum.

A record is stored as: length (8 bytes), checksum of the length (4), the bytes, their checksum (4).
"""

from __future__ import annotations

import gzip
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from tfx_k8s_trainer import _storage
from tfx_k8s_trainer.worker._input.files import damaged

_CHUNK_BYTES = 1 << 20
_HEADER = struct.Struct("<QI")
_LENGTH = struct.Struct("<Q")
_FRAME_BYTES = 16
_GZIP_MAGIC = b"\x1f\x8b"


def read(path: str) -> Iterator[tuple[list[bytes], NDArray[Any]]]:
    """Records and their lengths, about a megabyte at a time."""
    with _storage.open_file(path) as file:
        start = file.read(_HEADER.size)
        file.seek(0)
        if _is_header(start):  # first, since a record's length can begin like gzip
            yield from _chunks(path, file.read)
        elif start.startswith(_GZIP_MAGIC):
            try:
                yield from _chunks(path, gzip.GzipFile(fileobj=file, mode="rb").read)
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                raise damaged(path, f"gzip says {str(error)!r}") from None
        else:
            raise damaged(path, "it starts like neither TFRecords, gzip nor Parquet")


def _chunks(path: str, read_bytes: Callable[[int], bytes]) -> Iterator[tuple[list[bytes], NDArray[Any]]]:
    rest, lacking, count = b"", 0, 0
    while fresh := read_bytes(lacking or _CHUNK_BYTES):  # a cut record is finished alone, which spares a large copy
        data = rest + fresh
        records, end = _split(data)
        rest, lacking = data[end:], 0
        if records:
            lengths = np.fromiter(map(len, records), np.int64, len(records))
            intact = _intact(data, records, lengths)
            if not intact.all():
                raise damaged(path, f"record {count + int(intact.argmin()) + 1} fails its checksum")
            count += len(records)
            yield records, lengths
        if len(rest) >= _HEADER.size:
            if not _is_header(rest):  # before trusting the length with memory
                raise damaged(path, f"record {count + 1} has no valid TFRecord header")
            lacking = _LENGTH.unpack_from(rest)[0] + _FRAME_BYTES - len(rest)
    if rest:
        raise damaged(path, f"it ends inside record {count + 1}")


def _split(data: bytes) -> tuple[list[bytes], int]:
    """The whole records, and where they end. Every rank runs this loop for every row, so it is kept bare."""
    records = []
    start, size, length_at = 0, len(data), _LENGTH.unpack_from
    try:
        while (end := start + length_at(data, start)[0] + 16) <= size:
            records.append(data[start + 12 : end - 4])
            start = end
    except struct.error:  # fewer bytes are left than a length takes
        pass
    return records, start


def _intact(data: bytes, records: list[bytes], lengths: NDArray[Any]) -> NDArray[Any]:
    word_at = np.ndarray((len(data) - 3,), "<u4", data, strides=(1,))
    ends = np.cumsum(lengths + _FRAME_BYTES)
    distinct, which = np.unique(lengths, return_inverse=True)
    of_lengths = _checksums([_LENGTH.pack(length) for length in distinct.tolist()])[which]
    intact: NDArray[Any] = (word_at[ends - lengths - 8] == of_lengths) & (word_at[ends - 4] == _checksums(records))
    return intact


def _is_header(data: bytes) -> bool:
    return len(data) >= _HEADER.size and bool(_HEADER.unpack_from(data)[1] == _checksums([data[:8]])[0])


def _checksums(items: list[bytes]) -> NDArray[Any]:
    """CRC-32C, rotated and offset as the format prescribes."""
    crc = np.fromiter(map(google_crc32c.value, items), np.uint32, len(items))
    return ((crc >> 15) | (crc << 17)) + np.uint32(0xA282EAD8)
