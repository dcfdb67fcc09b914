"""Decodes many tf.Examples at once, with protobuf's runtime and no generated code.

Walking messages in Python is ten times too slow. But protobuf parses concatenated messages as one, appending their
repeated fields. So one parse gives all keys and undecoded values of many rows, and one more for each feature gives
its numbers. Markers put between the rows show where each ends.
"""

from __future__ import annotations

import functools
import random
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from tfx_k8s_trainer.worker._input.layout import Column, DataError, type_conflict

_Field = descriptor_pb2.FieldDescriptorProto
# Each message's fields, numbered from 1 as in tf.Example. A name alone is a message, merged when it repeats;
# a list is a repeated field.
_MESSAGES: dict[str, dict[str, Any]] = {
    "Merged": {"features": "MergedFeatures", "feature_lists": [_Field.TYPE_BYTES]},
    "MergedFeatures": {"entries": "Entry"},
    "Separate": {"features": "SeparateFeatures"},
    "SeparateFeatures": {"entries": ["Entry"]},
    "Entry": {"keys": [_Field.TYPE_BYTES], "cells": [_Field.TYPE_BYTES]},
    "Feature": {"bytes": "Bytes", "floats": "Floats", "ints": "Ints"},
    "Bytes": {"values": [_Field.TYPE_BYTES]},
    "Floats": {"values": [_Field.TYPE_FIXED32]},  # their bits, so that a NaN can serve as a marker
    "Ints": {"values": [_Field.TYPE_INT64]},
}
_DTYPES: dict[str, np.dtype[Any]] = {"bytes": np.dtype("O"), "floats": np.dtype("float32"), "ints": np.dtype("int64")}
_KINDS = {dtype: kind for kind, dtype in _DTYPES.items()}
_MARKER_TRIES = 20
_NAN = 0x7FC00000
# Closes the gaps between groups of 7 bits, then of 14, then of 28: the bits that stay, those that move, and how far.
_SQUEEZES = [
    (0x007F007F007F007F, 0x7F007F007F007F00, 1),
    (0x00003FFF00003FFF, 0x3FFF00003FFF0000, 2),
    (0x000000000FFFFFFF, 0x0FFFFFFF00000000, 4),
]
_random = random.Random()  # of our own, to leave the user's seeded sequence alone


def _message_classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="examples.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, (field_name, kind) in enumerate(fields.items(), 1):
            field = message.field.add(name=field_name, number=number, label=_Field.LABEL_OPTIONAL)
            element = kind
            if isinstance(kind, list):
                field.label, element = _Field.LABEL_REPEATED, kind[0]
            if isinstance(element, str):
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".{element}"
            else:
                field.type = element
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in _MESSAGES}


_CLASSES = _message_classes()
_ROW_KEY = b"\xff"  # not UTF-8, so no feature has this name
_ROW_MARKER = _CLASSES["Merged"](features={"entries": {"keys": [_ROW_KEY], "cells": [b""]}}).SerializeToString()
_ENCODED_ROW_KEY = _CLASSES["Entry"](keys=[_ROW_KEY]).SerializeToString()


class Examples:
    """Serialized tf.Examples, sorted into cells: one feature of one row, still encoded."""

    def __init__(self, records: list[bytes]) -> None:
        entries = _entries(_ROW_MARKER.join(records))
        cells = entries.cells[:]
        cells.append(b"")
        self._cells = np.fromiter(cells, object, len(cells))

        # Most rows have the same keys in the same order, so each such list is decoded only once.
        entries.ClearField("cells")
        entries.DiscardUnknownFields()
        key_lists, list_of_row = _distinct(entries.SerializeToString().split(_ENCODED_ROW_KEY))
        if len(list_of_row) != len(records):
            raise _not_examples()
        keys, features = _distinct(_parsed("Entry", _ENCODED_ROW_KEY.join([b"", *key_lists])).keys[:])
        self.names = {key.decode(errors="backslashreplace"): number for number, key in enumerate(keys) if number}

        list_starts = np.flatnonzero(features == 0)
        lists = np.cumsum(features == 0) - 1
        offsets = np.full((len(keys), len(key_lists)), -len(cells), np.int32)
        offsets[features, lists] = np.arange(len(features)) - list_starts[lists] - 1
        row_sizes = np.bincount(lists)[list_of_row]
        # Where a row lacks a feature, -1 picks the empty cell at the end.
        self._places = np.maximum(offsets[:, list_of_row] + (np.cumsum(row_sizes) - row_sizes), -1)

    def column(self, name: str, dtype: np.dtype[Any] | None = None) -> Column | None:
        """None if no row has the feature, or if its type is neither given nor shown."""
        if name not in self.names:
            return None
        cells = self._cells.take(self._places[self.names[name]]).tolist()
        kind = _kind_of(cells) if dtype is None else _KINDS[dtype]
        return None if kind is None else _decoded(name, kind, cells)


def _entries(data: bytes) -> Any:
    merged = _parsed("Merged", data)
    if any(merged.feature_lists):
        raise DataError("it holds tf.SequenceExample records. worker.batches reads only tf.Example.")
    entries = merged.features.entries
    if len(entries.keys) == len(entries.cells):
        return entries
    separate = _parsed("Separate", data).features.entries  # some writers leave an empty cell out
    keys, cells = [b"".join(entry.keys) for entry in separate], [b"".join(entry.cells) for entry in separate]
    return _CLASSES["Entry"](keys=keys, cells=cells)


def _distinct(items: list[bytes]) -> tuple[list[bytes], NDArray[Any]]:
    """The distinct items in order of appearance, and each item's place among them."""
    places = {item: place for place, item in enumerate(dict.fromkeys(items))}
    return list(places), np.fromiter(map(places.__getitem__, items), np.intp, len(items))


def _kind_of(cells: list[bytes]) -> str | None:
    feature = _parsed("Feature", b"".join(cells))
    kinds = [kind for kind in _DTYPES if feature.HasField(kind)]
    return max(kinds, key=lambda kind: len(getattr(feature, kind).values), default=None)


def _decoded(name: str, kind: str, cells: list[bytes]) -> Column:
    for _ in range(_MARKER_TRIES):
        marker, separator = _marker(kind)
        feature = _parsed("Feature", separator.join([*cells, b""]))
        for other, dtype in _DTYPES.items():
            if other != kind and getattr(feature, other).values:
                raise type_conflict(name, dtype, _DTYPES[kind])
        values = _as_array(kind, getattr(feature, kind))
        is_marker = values == (np.array(marker, object) if kind == "bytes" else marker)
        ends = np.flatnonzero(is_marker)
        if len(ends) == len(cells):
            lengths = ends.copy()
            lengths[1:] -= ends[:-1] + 1
            values = values[~is_marker]
            return Column(values.view(np.float32) if kind == "floats" else values, lengths)
        _marker.cache_clear()  # too many: the marker occurs in the data as well
    raise _not_examples()


@functools.cache
def _marker(kind: str) -> tuple[bytes | int, bytes]:
    """An unlikely value, and a cell that holds it."""
    values: dict[str, bytes | int] = {
        "bytes": _random.randbytes(8),
        "floats": _NAN | _random.getrandbits(22),
        "ints": _random.getrandbits(49),
    }
    return values[kind], _CLASSES["Feature"](**{kind: {"values": [values[kind]]}}).SerializeToString()


def _as_array(kind: str, message: Any) -> NDArray[Any]:
    """Numbers come from the message's packed encoding, which spares a Python object for each."""
    count = len(message.values)
    if kind == "bytes":
        return np.fromiter(message.values[:], object, count)
    message.DiscardUnknownFields()
    packed = message.SerializeToString()  # a short header, then the values
    if kind == "floats":
        return np.frombuffer(packed, "<u4", count, len(packed) - 4 * count)
    return _varints(packed, count)


def _varints(packed: bytes, count: int) -> NDArray[Any]:
    """The last `count` of them. Each has seven bits a byte, lowest first, and only its last byte is below 128."""
    data = np.frombuffer(packed + bytes(9), np.uint8)
    starts = np.flatnonzero(data[: len(packed) - 1] < 128)[-count:] + 1
    words = np.ndarray((len(packed),), "<u8", data, strides=(1,))[starts]
    last_bytes = ~words & 0x8080808080808080
    words &= last_bytes ^ (last_bytes - 1)  # drops what follows the first of those
    for low, high, gap in _SQUEEZES:
        moved = words & high
        moved >>= gap
        words &= low
        words |= moved
    if not last_bytes.all():  # numbers of nine or ten bytes, such as all negative ones
        longer = np.flatnonzero(last_bytes == 0)
        words[longer] |= data[starts[longer] + 8].astype(np.uint64) << 56  # its top bit stands for a tenth byte
    return words.view(np.int64)


def _parsed(message: str, data: bytes) -> Any:
    try:
        return _CLASSES[message].FromString(data)
    except DecodeError:
        raise _not_examples() from None


def _not_examples() -> DataError:
    return DataError("a record is not a tf.Example. worker.batches reads TFRecords of tf.Example, and Parquet.")
