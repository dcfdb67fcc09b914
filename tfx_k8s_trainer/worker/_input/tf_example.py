"""Decodes many tf.Examples at once, with protobuf's runtime and no generated code.

Walking messages in Python is ten times too slow. But protobuf parses concatenated messages as one, appending their
repeated fields. So one parse gives all keys and undecoded values of many rows, and one more for each feature gives
its numbers. Markers put between the rows show where each ends.
"""

from __future__ import annotations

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


class _Numbering(dict[bytes, int]):
    def __missing__(self, key: bytes) -> int:
        self[key] = len(self)
        return self[key]


class Examples:
    """Serialized tf.Examples, sorted into cells: one feature of one row, still encoded."""

    def __init__(self, records: list[bytes]) -> None:
        keys, cells = _entries(_ROW_MARKER.join(records))
        numbering = _Numbering({_ROW_KEY: 0})
        features = np.fromiter(map(numbering.__getitem__, keys), np.intp, len(keys))
        rows = np.cumsum(features == 0)
        if np.count_nonzero(features == 0) != len(records) - 1:
            raise _not_examples()
        # Where a row lacks a feature, -1 picks the empty cell at the end.
        self._cells = np.fromiter([*cells, b""], object, len(cells) + 1)
        self._places = np.full((len(numbering), len(records)), -1, np.int32)
        self._places[features, rows] = np.arange(len(cells))
        self.names = {key.decode(errors="backslashreplace"): number for key, number in numbering.items() if number}

    def column(self, name: str, dtype: np.dtype[Any] | None = None) -> Column | None:
        """None if no row has the feature, or if its type is neither given nor shown."""
        if name not in self.names:
            return None
        cells = self._cells.take(self._places[self.names[name]]).tolist()
        kind = _kind_of(cells) if dtype is None else _KINDS[dtype]
        return None if kind is None else _decoded(name, kind, cells)


def _entries(data: bytes) -> tuple[list[bytes], list[bytes]]:
    merged = _parsed("Merged", data)
    if any(merged.feature_lists):
        raise DataError("it holds tf.SequenceExample records. worker.batches reads only tf.Example.")
    keys, cells = merged.features.entries.keys[:], merged.features.entries.cells[:]
    if len(keys) == len(cells):
        return keys, cells
    entries = _parsed("Separate", data).features.entries  # some writers leave an empty cell out
    return [b"".join(entry.keys) for entry in entries], [b"".join(entry.cells) for entry in entries]


def _kind_of(cells: list[bytes]) -> str | None:
    feature = _parsed("Feature", b"".join(cells))
    kinds = [kind for kind in _DTYPES if feature.HasField(kind)]
    return max(kinds, key=lambda kind: len(getattr(feature, kind).values), default=None)


def _decoded(name: str, kind: str, cells: list[bytes]) -> Column:
    for _ in range(_MARKER_TRIES):  # a marker that also occurs in the data shows as one too many
        marker = _marker(kind)
        separator = _CLASSES["Feature"](**{kind: {"values": [marker]}}).SerializeToString()
        feature = _parsed("Feature", separator.join(cells) + separator)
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
    raise _not_examples()


def _marker(kind: str) -> bytes | int:
    if kind == "bytes":
        return _random.randbytes(8)
    return 0x7FC00000 | _random.getrandbits(22) if kind == "floats" else _random.getrandbits(28)


def _as_array(kind: str, message: Any) -> NDArray[Any]:
    count = len(message.values)
    if kind != "floats":
        return np.fromiter(message.values[:], _DTYPES[kind], count)
    message.DiscardUnknownFields()
    packed = message.SerializeToString()  # ends with the values as they lie in memory
    return np.frombuffer(packed, "<u4", count, len(packed) - 4 * count)


def _parsed(message: str, data: bytes) -> Any:
    try:
        return _CLASSES[message].FromString(data)
    except DecodeError:
        raise _not_examples() from None


def _not_examples() -> DataError:
    return DataError("a record is not a tf.Example. worker.batches reads TFRecords of tf.Example, and Parquet.")
