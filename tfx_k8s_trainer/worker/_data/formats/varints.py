"""Turns packed integers into an array and back, for `tf_example` and `example_encoding`.

Protobuf's runtime would make a Python object of each.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfx_k8s_trainer.worker._data.layout import DataError

# For words of 4 and 8 bytes, closes the gaps between groups of 7 bits, then of 14, then of 28.
# Each gives the bits that stay, those that move, and how far.
_SQUEEZES = {
    4: [(0x007F007F, 0x7F007F00, 1), (0x00003FFF, 0x3FFF0000, 2)],
    8: [
        (0x007F007F007F007F, 0x7F007F007F007F00, 1),
        (0x00003FFF00003FFF, 0x3FFF00003FFF0000, 2),
        (0x000000000FFFFFFF, 0x0FFFFFFF00000000, 4),
    ],
}


PADDING = bytes(10)


def encode(numbers: NDArray[Any]) -> tuple[bytes, NDArray[Any]]:
    """The bytes of all the numbers, and how many each takes."""
    unsigned = numbers.astype(np.uint64)
    shifts = np.arange(0, int(unsigned.max(initial=1)).bit_length(), 7, dtype=np.uint64)
    rests = unsigned[:, None] >> shifts
    digits, used = rests.astype(np.uint8) & 127, (rests > 0) | (shifts == 0)
    digits[rests > 127] |= 128
    return digits[used].tobytes(), used.sum(axis=1)


def decode(packed: bytes) -> NDArray[Any]:
    """Each has seven bits a byte, lowest first, and only its last byte is below 128."""
    data = np.frombuffer(b"\0" + packed + PADDING, np.uint8)
    return at(data[1:], np.flatnonzero(data[: len(packed)] < 128))


def at(data: NDArray[Any], starts: NDArray[Any]) -> NDArray[Any]:
    """The numbers that start at these places. `data` ends with PADDING."""
    words = np.ndarray((len(data) - 7,), "<u4", data, 0, (1,)).take(starts)
    last_bytes = ~words & 0x80808080
    if not last_bytes.all():  # some number takes more than four bytes
        words = np.ndarray((len(data) - 7,), "<u8", data, 0, (1,)).take(starts)
        last_bytes = ~words & 0x8080808080808080
    words &= last_bytes ^ (last_bytes - 1)  # drops what follows the first of those
    for low, high, gap in _SQUEEZES[words.itemsize]:
        moved = words & high
        moved >>= gap
        words &= low
        words |= moved
    if not last_bytes.all():  # numbers of nine or ten bytes, such as all negative ones
        longer = np.flatnonzero(last_bytes == 0)
        ninth, tenth = (data[starts[longer] + place].astype(np.uint64) for place in (8, 9))
        if (ninth & tenth & 0x80).any():
            raise DataError("a number takes more than ten bytes.")
        words[longer] |= (ninth & 0x7F) << 56 | (ninth >> 7 & tenth) << 63
    return words.astype(np.int64)
