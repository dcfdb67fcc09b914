"""A TFRecord's header and checksums, for `formats.tfrecord`, and for `file_formats` to tell the format."""

from __future__ import annotations

import struct
from typing import Any

import google_crc32c
import numpy as np
from numpy.typing import NDArray

HEADER = struct.Struct("<QI")


def is_header(data: bytes) -> bool:
    return len(data) >= HEADER.size and bool(HEADER.unpack_from(data)[1] == checksums([data[:8]])[0])


def checksums(items: list[bytes]) -> NDArray[Any]:
    """CRC-32C, rotated and offset as the format prescribes."""
    crc = np.fromiter(map(google_crc32c.value, items), np.uint32, len(items))
    return ((crc >> 15) | (crc << 17)) + np.uint32(0xA282EAD8)
