"""The keys, types and shapes of a batch, and how rows with any number of values are fitted to them."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]

MASK = "_mask"
SAMPLE_BYTES = 8 << 20


class DataError(ValueError):
    """A fault in the data, found where the file's name is not known."""


class Column(NamedTuple):
    """One feature of some rows: all their values end to end, and how many each row has."""

    values: NDArray[Any]
    lengths: NDArray[Any]


class Sample(NamedTuple):
    """Some rows of a file. A feature's column is None where they do not show its type."""

    path: str
    rows: int
    size: int
    columns: Mapping[str, Column | None]


class Feature(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    cut: bool  # the user chose the width, so longer rows lose their ends


class Layout:
    """Is the same on every rank, since all of them derive it from the same first rows."""

    def __init__(self, features: dict[str, Feature], lengths: bool, takes_all: bool) -> None:
        self.features = features
        self._lengths = lengths
        self._takes_all = takes_all
        self._left_out: set[str] = set()
        if lengths and (taken := [name for name in features if _length_key(name) in features]):
            raise ValueError(f"The data has a feature {_length_key(taken[0])!r} already. Leave it out of features.")

    def signature(self) -> dict[str, tuple[np.dtype[Any], tuple[int, ...]]]:
        """The type, and the shape of one row, under each key."""
        keys = {name: (feature.dtype, feature.shape) for name, feature in self.features.items()}
        if self._lengths:
            keys.update({_length_key(name): (np.dtype(np.int32), ()) for name in self.features})
        return keys

    def fit(self, columns: Mapping[str, Column | None], rows: int) -> Arrays:
        arrays = {}
        for name, feature in self.features.items():
            column = columns.get(name) or Column(np.empty(0, feature.dtype), np.zeros(rows, np.int32))
            arrays[name] = _padded(name, feature, column)
            if self._lengths:
                arrays[_length_key(name)] = np.minimum(column.lengths, _width(feature)).astype(np.int32)
        return arrays

    def unexpected(self, names: Iterable[str]) -> list[str]:
        """Those of the names that the user would expect to get, does not, and has not been told of."""
        if not self._takes_all:
            return []
        return [name for name in names if name not in self.features and name not in self._left_out]

    def leave_out(self, name: str) -> None:
        self._left_out.add(name)
        warnings.warn(
            f"worker.batches leaves out {name!r}, which has no value in the first {SAMPLE_BYTES >> 20} MiB of the "
            "data. To read it, name it in features.",
            stacklevel=1,
        )


def infer(
    samples: Iterable[Sample], widths: dict[str, int | None] | None, lengths: bool, least_rows: int
) -> tuple[Layout, int]:
    """The layout, and the rows seen: fewer than `least_rows` only if there are no more."""
    dtypes: dict[str, np.dtype[Any]] = {}
    longest: dict[str, int] = {}
    names: set[str] = set()
    rows = size = 0
    sample_bytes = SAMPLE_BYTES if widths is None or None in widths.values() else 0
    for sample in samples:
        rows, size = rows + sample.rows, size + sample.size
        names.update(sample.columns)
        for name, column in sample.columns.items():
            if column is not None:
                if dtypes.setdefault(name, column.values.dtype) != column.values.dtype:
                    raise ValueError(f"{sample.path}: {type_conflict(name, column.values.dtype, dtypes[name])}")
                longest[name] = max(longest.get(name, 0), int(column.lengths.max()))
        if size >= sample_bytes and rows >= least_rows and dtypes.keys() >= set(widths or ()):
            break
    if rows:
        _check_found(widths, names, typed=set(dtypes))

    features = {}
    for name, width in (widths or dict.fromkeys(sorted(dtypes))).items():
        if name in dtypes:
            inferred = (longest[name],) if longest[name] > 1 else ()
            features[name] = Feature(dtypes[name], (width,) if width else inferred, cut=width is not None)
    return Layout(features, lengths, takes_all=widths is None), rows


def type_conflict(name: str, found: np.dtype[Any], expected: np.dtype[Any]) -> DataError:
    here, elsewhere = ("bytes" if dtype.kind == "O" else dtype.name for dtype in (found, expected))
    return DataError(
        f"{name!r} holds {here} in some rows and {elsewhere} in others. Give it one type, or leave it out of features."
    )


def _check_found(widths: dict[str, int | None] | None, names: set[str], typed: set[str]) -> None:
    for name in widths or ():
        if name not in typed:
            close = difflib.get_close_matches(name, names - {name}, 1)
            cure = f"Did you mean {close[0]!r}?" if close else f"The data has {', '.join(sorted(names)[:50])}."
            raise ValueError(f"No row has a value for the feature {name!r}. {cure}")
    if not typed:
        raise ValueError("The first rows of the data have no features. TFRecords must hold tf.Example messages.")


def _padded(name: str, feature: Feature, column: Column) -> NDArray[Any]:
    values, lengths = column
    if values.dtype != feature.dtype:
        raise type_conflict(name, values.dtype, feature.dtype)
    rows, width, longest = len(lengths), _width(feature), int(lengths.max())
    if longest == width and len(values) == rows * width:
        return np.require(values, requirements="W").reshape(rows, *feature.shape)
    if longest > width:
        if not feature.cut:
            raise DataError(
                f"{name!r} has {longest} values in a row, and at most {width} in the first {SAMPLE_BYTES >> 20} MiB "
                f"of the data. Choose its width: features={{{name!r}: {longest}, ...}}."
            )
        position = np.arange(len(values)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        values = values[position < width]
    padding = {"f": np.nan, "O": b""}.get(feature.dtype.kind, 0)
    array = np.full((rows, width), padding, feature.dtype)
    array[np.arange(width) < lengths[:, None]] = values
    return array.reshape(rows, *feature.shape)


def _width(feature: Feature) -> int:
    return feature.shape[0] if feature.shape else 1


def _length_key(name: str) -> str:
    return f"{name}/length"
