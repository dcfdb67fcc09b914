"""The keys, types and shapes of a batch, and how rows with any number of values are fitted to them.

A source fills a `Survey` from the first rows, and the reader derives the `Layout` from that.
"""

from __future__ import annotations

import difflib
import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfx_k8s_trainer.worker._data.options import Widths

Arrays = dict[str, NDArray[Any]]

MASK = "_mask"
SAMPLE_BYTES = 8 << 20


class DataError(ValueError):
    """A fault in the data, found where the file's name is not known."""


class Column(NamedTuple):
    """One feature of some rows: all their values end to end, and how they are grouped.

    The first level counts the items of each row. In a sequence or a list of lists, the next counts those of each item.
    """

    values: NDArray[Any]
    levels: tuple[NDArray[Any], ...]


class Sample(NamedTuple):
    """Some rows of a file. A feature's column is None where they do not show its type."""

    path: str
    rows: int
    size: int  # as the format holds them
    memory: int  # while they wait in the shuffle buffer
    columns: Mapping[str, Column | None]


class Feature(NamedTuple):
    dtype: np.dtype[Any]
    widths: tuple[int, ...]  # for each level
    chosen: int  # the user gave this many of them, and there longer rows lose their ends

    @property
    def shape(self) -> tuple[int, ...]:
        single = self.widths[-1] == 1 and self.chosen < len(self.widths)
        return self.widths[:-1] if single else self.widths

    @property
    def size(self) -> int:
        return math.prod(self.widths)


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

    def conformed(self, name: str, column: Column | None, rows: int) -> Column:
        """The column with the feature's type and depth, which an empty one may not have shown."""
        feature = self.features[name]
        if column is None or (not column.levels[0].any() and len(column.levels) != len(feature.widths)):
            inner = [np.zeros(0, np.int32)] * (len(feature.widths) - 1)
            return Column(np.empty(0, feature.dtype), (np.zeros(rows, np.int32), *inner))
        if not len(column.values):
            column = Column(np.empty(0, feature.dtype), column.levels)
        _check_alike(name, column, feature.dtype, len(feature.widths))
        return column

    def fit(self, name: str, column: Column) -> Arrays:
        """A conformed column as dense arrays."""
        feature, lengths = self.features[name], column.levels[0]
        array = column.values
        for level in reversed(range(len(feature.widths))):
            longest = int(column.levels[level].max(initial=0))
            if longest > feature.widths[level] and level >= feature.chosen:
                raise _too_long(name, feature, level, longest)
            array = _padded(array, column.levels[level], longest, feature.widths[level])
        arrays = {name: array.reshape(len(lengths), *feature.shape)}
        if self._lengths:
            arrays[_length_key(name)] = np.minimum(lengths, feature.widths[0]).astype(np.int32)
        return arrays

    def unexpected(self, name: str) -> bool:
        """Whether the user would expect to get this feature, does not, and has not been told."""
        return self._takes_all and name not in self.features and name not in self._left_out

    def leave_out(self, name: str) -> None:
        self._left_out.add(name)
        warnings.warn(
            f"worker.batches leaves out {name!r}, which has no value in the first {SAMPLE_BYTES >> 20} MiB of the "
            "data. To read it, name it in features.",
            stacklevel=1,
        )


class Survey:
    """What the first rows show."""

    def __init__(self, widths: Widths, least_rows: int) -> None:
        self.rows = self.memory = self._size = 0
        self._widths, self._least_rows = widths, least_rows
        self._names: set[str] = set()
        self._dtypes: dict[str, np.dtype[Any]] = {}
        self._longest: dict[str, list[int]] = {}

    def add(self, sample: Sample) -> None:
        self.rows += sample.rows
        self.memory += sample.memory
        self._size += sample.size
        self._names.update(sample.columns)
        for name, column in sample.columns.items():
            if column is not None:
                longest = self._longest.get(name, [1] * len(column.levels))
                try:
                    _check_alike(name, column, self._dtypes.setdefault(name, column.values.dtype), len(longest))
                except DataError as error:
                    raise ValueError(f"{sample.path}: {error}") from None
                self._longest[name] = [int(level.max(initial=most)) for level, most in zip(column.levels, longest)]

    def has_enough(self) -> bool:
        """Of rows, whichever features they had."""
        inferring = self._widths is None or () in self._widths.values()
        nested = any(len(self._longest[name]) > len(self._chosen(name)) for name in self._wanted())
        return self.rows >= self._least_rows and (self._size >= SAMPLE_BYTES or not (inferring or nested))

    def has_seen(self, names: Iterable[str]) -> bool:
        return self._dtypes.keys() >= set(names)

    def layout(self, lengths: bool) -> Layout:
        for name in self._widths or ():
            if name not in self._dtypes:
                close = difflib.get_close_matches(name, self._names - {name}, 1)
                cure = (
                    f"Did you mean {close[0]!r}?" if close else f"The data has {', '.join(sorted(self._names)[:50])}."
                )
                raise ValueError(f"No row has a value for the feature {name!r}. {cure}")
        if not self._dtypes:
            raise ValueError("The first rows of the data have no features. TFRecords must hold tf.Example messages.")
        features = {}
        for name in self._wanted():
            chosen, longest = self._chosen(name), self._longest[name]
            if len(chosen) > len(longest):
                raise ValueError(f"features gives {name!r} {len(chosen)} widths, and it takes {len(longest)}.")
            features[name] = Feature(self._dtypes[name], (*chosen, *longest[len(chosen) :]), len(chosen))
        return Layout(features, lengths, takes_all=self._widths is None)

    def _wanted(self) -> list[str]:
        return [name for name in self._widths or sorted(self._dtypes) if name in self._dtypes]

    def _chosen(self, name: str) -> tuple[int, ...]:
        return self._widths[name] if self._widths else ()


def conflict(name: str, here: object, elsewhere: object) -> DataError:
    here, elsewhere = ("bytes" if str(kind) == "object" else kind for kind in (here, elsewhere))
    return DataError(
        f"{name!r} holds {here} in some rows and {elsewhere} in others. Give it one type, or leave it out of features."
    )


def _check_alike(name: str, column: Column, dtype: np.dtype[Any], depth: int) -> None:
    if column.values.dtype != dtype:
        raise conflict(name, column.values.dtype, dtype)
    if len(column.levels) != depth:
        raise conflict(name, *("lists of " * (each - 1) + "values" for each in (len(column.levels), depth)))


def _too_long(name: str, feature: Feature, level: int, longest: int) -> DataError:
    cure = (*feature.widths[:level], longest) if level else longest
    return DataError(
        f"{name!r} has {longest} values in {'an item of ' * bool(level)}a row, and at most {feature.widths[level]} in "
        f"the first {SAMPLE_BYTES >> 20} MiB of the data. Choose its width: features={{{name!r}: {cure}, ...}}."
    )


def _padded(items: NDArray[Any], lengths: NDArray[Any], longest: int, width: int) -> NDArray[Any]:
    shape = (len(lengths), width, *items.shape[1:])
    if longest == width and len(items) == len(lengths) * width:
        return np.require(items, requirements="W").reshape(shape)
    if longest > width:
        items = items[np.arange(len(items)) - np.repeat(np.cumsum(lengths) - lengths, lengths) < width]
    array = np.full(shape, {"f": np.nan, "O": b""}.get(items.dtype.kind, 0), items.dtype)
    array[np.arange(width) < lengths[:, None]] = items
    return array


def _length_key(name: str) -> str:
    return f"{name}/length"
