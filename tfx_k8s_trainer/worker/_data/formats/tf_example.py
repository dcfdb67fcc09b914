"""Decodes many tf.Examples or tf.SequenceExamples at once, for `example_source`. It needs no TensorFlow.

Walking messages in Python is ten times too slow. But protobuf parses concatenated messages as one, appending their
repeated fields. So one parse gives all keys and undecoded values of many rows, and one more for each feature gives
its numbers. Where a row may hold several, markers put between the rows show where each ends. That holds for the usual
encoding; at any sign of another, protobuf first reads each record and encodes it again.
"""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from google.protobuf.unknown_fields import UnknownFieldSet
from numpy.typing import NDArray

from tfx_k8s_trainer._debug import swallowed
from tfx_k8s_trainer.worker._data.formats import varints
from tfx_k8s_trainer.worker._data.formats.example_messages import canonical, encoded, not_examples, parsed
from tfx_k8s_trainer.worker._data.layout import Column, DataError, Feature, conflict

_DTYPES: dict[str, np.dtype[Any]] = {"bytes": np.dtype("O"), "floats": np.dtype("float32"), "ints": np.dtype("int64")}
_KINDS = {dtype: kind for kind, dtype in _DTYPES.items()}
_MARKER_TRIES = 20
_BLOB_BYTES = 8 << 10
_NAN = 0x7FC00000
_random = random.Random()  # of our own, to leave the user's seeded sequence alone

_ROW_KEY = b"\xff"  # not UTF-8, so no feature has this name
_MARKED = {"entries": {"keys": [_ROW_KEY], "cells": [b""]}}
_ROW_MARKER = encoded("Merged", features=_MARKED, feature_lists=_MARKED)
_ENCODED_ROW_KEY = encoded("Entries", keys=[_ROW_KEY])


def columns(
    records: list[bytes], wanted: Callable[[str], bool], expected: Mapping[str, Feature]
) -> dict[str, Column | None]:
    """Every feature's column. None if it is not wanted, or if its type is neither expected nor shown."""
    with swallowed(DataError):
        return _columns(records, wanted, expected, is_canonical=False)
    return _columns([canonical(record) for record in records], wanted, expected, is_canonical=True)


def _columns(
    records: list[bytes], wanted: Callable[[str], bool], expected: Mapping[str, Feature], is_canonical: bool
) -> dict[str, Column | None]:
    merged = parsed("Merged", _ROW_MARKER.join(records))
    features, lists = (_Cells(each.entries, len(records)) for each in (merged.features, merged.feature_lists))
    found: dict[str, Column | None] = dict.fromkeys([*features.places, *lists.places])
    for name in filter(wanted, found):
        if name not in lists.places:
            found[name] = _column(name, features.of(name), expected.get(name), is_canonical)
        elif name in features.places:
            raise DataError(f"{name!r} is both a feature and a feature list. Rename one, or leave it out of features.")
        else:
            steps = [parsed("Bytes", cell).values[:] for cell in lists.of(name)]
            column = _column(name, list(itertools.chain.from_iterable(steps)), expected.get(name), is_canonical)
            counts = np.fromiter(map(len, steps), np.int64, len(steps))
            if column is None and counts.any():  # steps without a value count, whatever the type turns out to be
                column = Column(np.empty(0, np.int64), (np.zeros(counts.sum(), np.int64),))
            found[name] = column and Column(column.values, (counts, *column.levels))
    return found


class _Cells:
    """One map of many records, sorted into cells: one feature of one row, still encoded."""

    def __init__(self, entries: Any, rows: int) -> None:
        if len(entries.keys) != len(entries.cells) or len(entries.keys) < rows - 1:
            raise not_examples()
        self.places: dict[str, slice | NDArray[Any]] = {}
        if len(entries.keys) == rows - 1:  # only the markers
            return
        self._cells: list[bytes] = entries.cells[:]
        entries.ClearField("cells")
        entries.DiscardUnknownFields()
        key_lists = entries.SerializeToString()
        first = key_lists.partition(_ENCODED_ROW_KEY)[0]
        places: Mapping[bytes, slice | NDArray[Any]]
        if key_lists == _ENCODED_ROW_KEY.join([first] * rows):  # as most writers leave them
            keys = parsed("Entries", first).keys
            places = {key: slice(offset, None, len(keys) + 1) for offset, key in enumerate(keys)}
        else:
            self._cells.append(b"")
            places = _locate(key_lists.split(_ENCODED_ROW_KEY), rows)
        self.places = {key.decode(errors="backslashreplace"): place for key, place in places.items()}

    def of(self, name: str) -> list[bytes]:
        place = self.places[name]
        return self._cells[place] if isinstance(place, slice) else self._cell_array.take(place).tolist()

    @functools.cached_property
    def _cell_array(self) -> NDArray[Any]:
        return np.fromiter(self._cells, object, len(self._cells))


def _locate(key_lists: list[bytes], rows: int) -> dict[bytes, NDArray[Any]]:
    """For each key, the place of its cell in each row. Where a row lacks it, -1 picks the empty cell at the end."""
    if len(key_lists) != rows:
        raise not_examples()
    distinct, list_of_row = _distinct(key_lists)
    keys, features = _distinct(parsed("Entries", _ENCODED_ROW_KEY.join([b"", *distinct])).keys[:])
    list_starts = np.flatnonzero(features == 0)
    lists = np.cumsum(features == 0) - 1
    offsets = np.full((len(keys), len(distinct)), np.iinfo(np.int32).min, np.int32)
    offsets[features, lists] = np.arange(len(features)) - list_starts[lists] - 1
    row_sizes = np.bincount(lists)[list_of_row]
    places = np.maximum(offsets[:, list_of_row] + (np.cumsum(row_sizes) - row_sizes), -1)
    return dict(zip(keys[1:], places[1:]))


def _distinct(items: list[bytes]) -> tuple[list[bytes], NDArray[Any]]:
    """The distinct items in order of appearance, and each item's place among them."""
    places = {item: place for place, item in enumerate(dict.fromkeys(items))}
    return list(places), np.fromiter(map(places.__getitem__, items), np.intp, len(items))


def _column(name: str, cells: list[bytes], expected: Feature | None, is_canonical: bool) -> Column | None:
    if expected:
        kind, single = _KINDS[expected.dtype], expected.widths[-1] == 1
    else:
        fullest = parsed("Feature", max(cells, key=len, default=b""))
        if not (kind := fullest.WhichOneof("kind")):
            if not is_canonical and any(cells):
                raise not_examples()
            return None
        single = len(getattr(fullest, kind).values) <= 1
    return (_singles(kind, cells) if single else None) or _lists(name, kind, cells, is_canonical)


@functools.cache
def _headers(kind: str) -> tuple[NDArray[Any], NDArray[Any]]:
    """By a cell's size: which bits of its first word are the header, and what they are if it has at most one value."""
    masks, headers = np.zeros(256, np.uint32), np.ones(256, np.uint32)  # nothing matches these
    tag = encoded("Feature", **{kind: {}})[0]
    headers[0], masks[2], headers[2] = 0, 0xFFFF, tag
    for size in {"bytes": range(4, 130), "floats": (4, 8), "ints": range(4, 15)}[kind]:
        masks[size], headers[size] = 0xFFFFFFFF, int.from_bytes(bytes([tag, size - 2, 0x0A, size - 4]), "little")
    return masks, headers


def _singles(kind: str, cells: list[bytes]) -> Column | None:
    """Without markers, which double the work. None if a cell may hold more than one value."""
    sizes = _sizes(cells)
    if sizes.dtype != np.uint8 or not cells:
        return _blobs(cells) if kind == "bytes" and sizes.sum() > _BLOB_BYTES * len(cells) else None
    joined = b"".join([*cells, varints.PADDING])
    words = np.ndarray((len(joined) - 3,), "<u4", joined, strides=(1,))
    ends = sizes.cumsum(dtype=np.intp)
    starts = ends - sizes
    masks, headers = _headers(kind)
    if (words[starts] & masks.take(sizes) != headers.take(sizes)).any():
        return None
    filled = sizes > (3 if kind == "bytes" else 4)
    if kind == "bytes":
        items = parsed("PackedFeature", joined[: -len(varints.PADDING)]).bytes.values[:]
        return Column(np.fromiter(items, object, len(items)), (filled.astype(np.int32),))
    starts = starts[filled] + 4
    if kind == "floats":
        return Column(words[starts].view("<f4"), (filled.astype(np.int32),))
    data, lasts = np.frombuffer(joined, np.uint8), ends[filled] - 1
    if np.count_nonzero(data > 127) != (lasts - starts).sum() or data.take(lasts).max(initial=0) > 127:
        return None  # in a cell with one number, all of its bytes but the last have their top bit set
    return Column(varints.at(data, starts), (filled.astype(np.int32),))


def _blobs(cells: list[bytes]) -> Column | None:
    """One by one, which for values as large as images is quicker than copying them all together."""
    values: list[bytes] = []
    lengths = np.zeros(len(cells), np.int32)
    for row, cell in enumerate(cells):
        feature = parsed("Feature", cell)
        if feature.WhichOneof("kind") not in ("bytes", None):
            return None
        values += (items := feature.bytes.values)
        lengths[row] = len(items)
    return Column(np.fromiter(values, object, len(values)), (lengths,))


def _sizes(items: list[bytes]) -> NDArray[Any]:
    try:
        return np.frombuffer(bytes(map(len, items)), np.uint8)  # the quicker way, for sizes below 256
    except ValueError:
        return np.fromiter(map(len, items), np.int64, len(items))


def _lists(name: str, kind: str, cells: list[bytes], is_canonical: bool) -> Column:
    for _ in range(_MARKER_TRIES):
        marker, separator = _marker(kind)
        values = _values(name, kind, separator.join([*cells, b""]), is_canonical)
        is_marker = (values.view(np.uint32) if kind == "floats" else values) == marker
        ends = np.flatnonzero(is_marker)
        if len(ends) == len(cells):
            lengths = ends.copy()
            lengths[1:] -= ends[:-1] + 1
            return Column(values[~is_marker], (lengths,))
        _marker.cache_clear()  # too many: the marker occurs in the data as well
    raise not_examples()


@functools.cache
def _marker(kind: str) -> tuple[NDArray[Any], bytes]:
    """An unlikely value, and a cell that holds it."""
    values: dict[str, bytes | int] = {
        "bytes": _random.randbytes(8),
        "floats": _NAN | _random.getrandbits(22),
        "ints": _random.getrandbits(28),  # larger ones are slower to decode
    }
    cell = encoded("Feature", **{kind: {"values": [values[kind]]}})
    return np.array(values[kind], object if kind == "bytes" else np.uint32), cell


def _values(name: str, kind: str, cells: bytes, is_canonical: bool) -> NDArray[Any]:
    """Numbers stay packed as they are stored, which spares a Python object for each."""
    feature = parsed("PackedFeature", cells)
    for other, dtype in _DTYPES.items():
        if other != kind and feature.HasField(other) and (getattr(feature, other).values or not is_canonical):
            raise conflict(name, dtype, _DTYPES[kind])
    items = getattr(feature, kind).values[:]
    if kind == "bytes":
        return np.fromiter(items, object, len(items))
    if len(UnknownFieldSet(getattr(feature, kind))):  # numbers stored one by one
        feature = parsed("PackedFeature", parsed("Feature", cells).SerializeToString())
        items = getattr(feature, kind).values[:]
    packed, sizes = b"".join(items), _sizes(items)
    if kind == "floats":
        if (sizes & 3).any():
            raise not_examples()
        return np.frombuffer(packed, "<f4")
    if packed and np.frombuffer(packed, np.uint8).take(sizes.cumsum(dtype=np.intp) - 1).max() > 127:
        raise not_examples()
    return varints.decode(packed)
