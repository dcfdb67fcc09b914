"""Turns Parquet's columns into features, for `parquet_source`.

It takes structs apart, and gives each feature one type over all files.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tfx_k8s_trainer._debug import swallowed
from tfx_k8s_trainer.worker._data.arrow_rows import nested
from tfx_k8s_trainer.worker._data.files import File
from tfx_k8s_trainer.worker._data.layout import DataError, conflict

_TEXT = ("string", "large_string", "string_view", "binary", "large_binary", "binary_view", "fixed_size_binary")


def leaves(name: str, kind: Any) -> Iterator[tuple[str, Any]]:
    """The name and the stored type of each feature in a column. A struct's fields are named "struct.field"."""
    if isinstance(kind, pa.BaseExtensionType):
        yield from leaves(name, kind.storage_type)
    elif pa.types.is_struct(kind):
        for field in kind:
            yield from leaves(f"{name}.{field.name}", field.type)
    elif pa.types.is_dictionary(kind) or _is_list(kind):
        yield from leaves(name, kind.value_type)
    else:
        yield name, kind


def widened(name: str, so_far: Any, stored: Any) -> Any:
    """A type for a feature that has had one type so far, or None, and now has another."""
    kind = _readable(name, stored)
    if so_far is None or kind == so_far:
        return kind
    try:
        schemas = [pa.schema([(name, each)]) for each in (so_far, kind)]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        raise conflict(name, *("bytes" if each == pa.large_binary() else each for each in (kind, so_far))) from None


def partition_values(files: Collection[File]) -> list[dict[str, Any]]:
    """For each file, its folders' values as scalars: 32-bit integers if all are such, as pyarrow.dataset has it."""
    values = {}
    for key in {key for file in files for key in file.partition}:
        values[key] = pa.array([file.partition.get(key) for file in files], pa.string())
        with swallowed(pa.ArrowInvalid):
            values[key] = values[key].cast(pa.int32())
    return [{key: values[key][number] for key in file.partition} for number, file in enumerate(files)]


def features(columns: Iterable[tuple[str, Any]], types: Mapping[str, Any]) -> Any:
    """A record batch of those features in the columns that have a type, with times as whole numbers."""
    found = {name: array for column in columns for name, array in _arrays(*column, types)}
    return pa.RecordBatch.from_pydict({name: found[name] for name in sorted(found)})


def _arrays(name: str, array: Any, types: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        yield from _arrays(name, array.storage, types)
    elif pa.types.is_dictionary(kind):
        yield from _arrays(name, array.dictionary_decode(), types)
    elif pa.types.is_struct(kind):
        for field, child in zip(kind, array.flatten()):
            yield from _arrays(f"{name}.{field.name}", child, types)
    elif _is_list(kind):
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        for leaf, items in _arrays(name, array.flatten(), types):
            yield leaf, nested(lengths, items)
    elif name in types:
        yield name, _cast(name, array, types[name])


def _cast(name: str, array: Any, kind: Any) -> Any:
    try:
        array = array if array.type == kind else array.cast(kind)
    except pa.ArrowInvalid as error:
        raise DataError(
            f"{name!r} is {array.type} here and {kind} over all files, which cannot hold its values ({error}). "
            "Give it one type, or leave it out of features."
        ) from None
    return array.view(pa.int64() if kind.bit_width == 64 else pa.int32()) if pa.types.is_temporal(kind) else array


def _readable(name: str, kind: Any) -> Any:
    types = pa.types
    if str(kind).partition("[")[0] in _TEXT:
        return pa.large_binary()
    if types.is_decimal(kind):
        return pa.float64()
    if types.is_timestamp(kind) and kind.tz:
        return pa.timestamp(kind.unit, "UTC")  # a zone only says how to show the instant
    if any(test(kind) for test in (types.is_integer, types.is_floating, types.is_boolean, types.is_temporal)):
        return kind
    raise DataError(
        f"{name!r} is a {kind}, and worker.batches reads single values, lists and structs. "
        "Name the other columns in features, or store it as a list of structs."
    )


def _is_list(kind: Any) -> bool:
    return hasattr(kind, "value_field") and not pa.types.is_map(kind)
