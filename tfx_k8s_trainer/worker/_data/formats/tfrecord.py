"""Cuts a TFRecord file into blocks of whole records, and a block into its records, verifying every checksum.

`example_source` reads through it, and the prediction task writes. A record is stored as: length (8 bytes), checksum of
the length (4), the bytes, their checksum (4).
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfx_k8s_trainer.worker._data.file_formats import damaged
from tfx_k8s_trainer.worker._data.formats.streams import Stream
from tfx_k8s_trainer.worker._data.tfrecord_header import HEADER, checksums, is_header

FRAME_BYTES = 16
_LENGTH = struct.Struct("<Q")
_LARGE_BYTES = 8 << 10  # such records are views of their block, not copies
_MAX_RECORD_BYTES = 1 << 31  # protobuf's limit


def blocks(stream: Stream, size: int) -> Iterator[tuple[bytes, int, int]]:
    """Each block's bytes, its records' number, and the number before it. It ends once it has reached `size`."""
    path, before = stream.file.path, 0
    while data := stream.read(size):
        count, end = _count(data)
        if end < len(data):
            count += 1
            header = data[end : end + HEADER.size]
            lacking = stream.read(HEADER.size - len(header))
            header += lacking
            if len(header) < HEADER.size:
                raise damaged(path, f"it ends inside record {before + count}")
            if not is_header(header):  # before trusting the length with memory
                raise damaged(path, f"record {before + count} has no valid TFRecord header")
            [length] = _LENGTH.unpack_from(header)
            if length >= _MAX_RECORD_BYTES:
                raise damaged(path, f"record {before + count} claims {length:,} bytes, and the limit is 2 GiB")
            end += length + FRAME_BYTES
            data = b"".join([data, lacking, stream.read(end - len(data) - len(lacking))])
            if len(data) < end:
                raise damaged(path, f"it ends inside record {before + count}")
        yield data, count, before
        before += count


def records(path: str, block: bytes, count: int, before: int) -> list[bytes]:
    found = _split(np.frombuffer(block, np.uint8) if len(block) > _LARGE_BYTES * count else block)
    lengths = np.fromiter(map(len, found), np.int64, len(found))
    if found and not (intact := _intact(block, found, lengths)).all():
        raise damaged(path, f"record {before + int(intact.argmin()) + 1} fails its checksum")
    if len(found) != count or int(lengths.sum()) + FRAME_BYTES * count != len(block):
        raise ValueError(f"{path} has changed since it was first read. Files must not change during a run.")
    return found


def framed(found: list[bytes]) -> bytes:
    """The records as a file holds them."""
    lengths = list(map(_LENGTH.pack, map(len, found)))
    of_lengths, of_records = (checksums(each).astype("<u4").view("V4").tolist() for each in (lengths, found))
    return b"".join(itertools.chain.from_iterable(zip(lengths, of_lengths, found, of_records)))


def _count(data: bytes) -> tuple[int, int]:
    """How many whole records there are, and where they end."""
    count = start = 0
    size, length_at = len(data), _LENGTH.unpack_from
    try:
        while (end := start + length_at(data, start)[0] + 16) <= size:
            count, start = count + 1, end
    except struct.error:  # fewer bytes are left than a length takes
        pass
    return count, start


def _split(data: Any) -> list[bytes]:
    """The whole records. This loop runs for every row, so it is kept bare."""
    found = []
    start, size, length_at = 0, len(data), _LENGTH.unpack_from
    try:
        while (end := start + length_at(data, start)[0] + 16) <= size:
            found.append(data[start + 12 : end - 4])
            start = end
    except struct.error:
        pass
    return found


def _intact(data: bytes, found: list[bytes], lengths: NDArray[Any]) -> NDArray[Any]:
    word_at = np.ndarray((len(data) - 3,), "<u4", data, strides=(1,))
    ends = np.cumsum(lengths + FRAME_BYTES)
    distinct = sorted(set(lengths.tolist()))
    of_lengths = checksums(list(map(_LENGTH.pack, distinct)))[np.searchsorted(distinct, lengths)]
    intact: NDArray[Any] = (word_at[ends - lengths - 8] == of_lengths) & (word_at[ends - 4] == checksums(found))
    return intact
