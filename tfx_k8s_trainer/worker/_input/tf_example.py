"""Decodes many tf.Examples at once, with protobuf's runtime and no generated code.

Walking messages in Python is ten times too slow. But protobuf parses concatenated messages as one, appending their
repeated fields. So one parse gives all keys and undecoded values of many rows, and one more for each feature gives
its numbers. Where a row may hold several, markers put between the rows show where each ends.
"""

from __future__ import annotations

import functools
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from numpy.typing import NDArray

from tfx_k8s_trainer.worker._input import varints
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
    "PackedFeature": {"bytes": "Bytes", "floats": "Bytes", "ints": "Bytes"},
    "Bytes": {"values": [_Field.TYPE_BYTES]},
    "Floats": {"values": [_Field.TYPE_FIXED32]},  # their bits, so that a NaN can serve as a marker
    "Ints": {"values": [_Field.TYPE_INT64]},
}
_DTYPES: dict[str, np.dtype[Any]] = {"bytes": np.dtype("O"), "floats": np.dtype("float32"), "ints": np.dtype("int64")}
_KINDS = {dtype: kind for kind, dtype in _DTYPES.items()}
_MARKER_TRIES = 20
_NAN = 0x7FC00000
_EMPTY_CELL_BYTES = {"bytes": 2, "floats": 4, "ints": 4}  # at most: the headers of a list and of its packed numbers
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
        self._cells: list[bytes] = entries.cells[:]
        entries.ClearField("cells")
        entries.DiscardUnknownFields()
        key_lists = entries.SerializeToString()
        first = key_lists.partition(_ENCODED_ROW_KEY)[0]
        self._places: Mapping[bytes, slice | NDArray[Any]]
        if key_lists == _ENCODED_ROW_KEY.join([first] * len(records)):  # as most writers leave them
            keys = _parsed("Entry", first).keys
            self._places = {key: slice(offset, None, len(keys) + 1) for offset, key in enumerate(keys)}
        else:
            self._cells.append(b"")
            self._places = _locate(key_lists.split(_ENCODED_ROW_KEY), len(records))
        self.names = {key.decode(errors="backslashreplace"): key for key in self._places}

    def column(self, name: str, dtype: np.dtype[Any] | None = None, *, likely_single: bool = False) -> Column | None:
        """None if no row has the feature, or if its type is neither given nor shown. The hint only saves time."""
        if name not in self.names:
            return None
        place = self._places[self.names[name]]
        cells = self._cells[place] if isinstance(place, slice) else self._cell_array.take(place).tolist()
        if dtype is not None:
            kind = _KINDS[dtype]
        else:
            fullest = _parsed("Feature", max(cells, key=len))
            counts = {each: len(getattr(fullest, each).values) for each in _DTYPES if fullest.HasField(each)}
            if not counts:
                return None
            kind = max(counts, key=counts.__getitem__)
            likely_single = counts[kind] <= 1
        return (_singles(name, kind, cells) if likely_single else None) or _lists(name, kind, cells)

    @functools.cached_property
    def _cell_array(self) -> NDArray[Any]:
        return np.fromiter(self._cells, object, len(self._cells))


def _locate(key_lists: list[bytes], rows: int) -> dict[bytes, NDArray[Any]]:
    """For each key, the place of its cell in each row. Where a row lacks it, -1 picks the empty cell at the end."""
    if len(key_lists) != rows:
        raise _not_examples()
    distinct, list_of_row = _distinct(key_lists)
    keys, features = _distinct(_parsed("Entry", _ENCODED_ROW_KEY.join([b"", *distinct])).keys[:])
    list_starts = np.flatnonzero(features == 0)
    lists = np.cumsum(features == 0) - 1
    offsets = np.full((len(keys), len(distinct)), np.iinfo(np.int32).min, np.int32)
    offsets[features, lists] = np.arange(len(features)) - list_starts[lists] - 1
    row_sizes = np.bincount(lists)[list_of_row]
    places = np.maximum(offsets[:, list_of_row] + (np.cumsum(row_sizes) - row_sizes), -1)
    return dict(zip(keys[1:], places[1:]))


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


def _singles(name: str, kind: str, cells: list[bytes]) -> Column | None:
    """Without markers, which double the work. None unless each cell that is not empty holds exactly one value."""
    values = _values(name, kind, b"".join(cells))
    filled = _sizes(cells) > _EMPTY_CELL_BYTES[kind]
    return Column(values, filled.astype(np.int32)) if np.count_nonzero(filled) == len(values) else None


def _sizes(cells: list[bytes]) -> NDArray[Any]:
    try:
        return np.frombuffer(bytes(map(len, cells)), np.uint8)  # the quicker way, for sizes below 256
    except ValueError:
        return np.fromiter(map(len, cells), np.int64, len(cells))


def _lists(name: str, kind: str, cells: list[bytes]) -> Column:
    for _ in range(_MARKER_TRIES):
        marker, separator = _marker(kind)
        values = _values(name, kind, separator.join([*cells, b""]))
        is_marker = (values.view(np.uint32) if kind == "floats" else values) == marker
        ends = np.flatnonzero(is_marker)
        if len(ends) == len(cells):
            lengths = ends.copy()
            lengths[1:] -= ends[:-1] + 1
            return Column(values[~is_marker], lengths)
        _marker.cache_clear()  # too many: the marker occurs in the data as well
    raise _not_examples()


@functools.cache
def _marker(kind: str) -> tuple[NDArray[Any], bytes]:
    """An unlikely value, and a cell that holds it."""
    values: dict[str, bytes | int] = {
        "bytes": _random.randbytes(8),
        "floats": _NAN | _random.getrandbits(22),
        "ints": _random.getrandbits(28),  # larger ones are slower to decode
    }
    cell = _CLASSES["Feature"](**{kind: {"values": [values[kind]]}}).SerializeToString()
    return np.array(values[kind], object if kind == "bytes" else np.uint32), cell


def _values(name: str, kind: str, cells: bytes) -> NDArray[Any]:
    """Numbers stay packed as they are stored, which spares a Python object for each."""
    feature = _parsed("PackedFeature", cells)
    if any(len(UnknownFieldSet(getattr(feature, each))) for each in ("floats", "ints")):  # numbers stored one by one
        feature = _parsed("PackedFeature", _parsed("Feature", cells).SerializeToString())
    for other, dtype in _DTYPES.items():
        if other != kind and (items := getattr(feature, other).values) and (other == "bytes" or any(items)):
            raise type_conflict(name, dtype, _DTYPES[kind])
    items = getattr(feature, kind).values[:]
    if kind == "bytes":
        return np.fromiter(items, object, len(items))
    packed = b"".join(items)
    if kind == "ints":
        return varints.decode(packed)
    if len(packed) % 4:
        raise _not_examples()
    return np.frombuffer(packed, "<f4")


def _parsed(message: str, data: bytes) -> Any:
    try:
        return _CLASSES[message].FromString(data)
    except DecodeError:
        raise _not_examples() from None


def _not_examples() -> DataError:
    return DataError("a record is not a tf.Example. worker.batches reads TFRecords of tf.Example, and Parquet.")
