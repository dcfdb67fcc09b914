"""Typed records as JSON. A record is a NamedTuple of JSON's scalars, tuples and other records.

`record` is for messages between the processes of one launch, which all run the same code. `stored` is for whatever a
later release may read: it spells out the names that are written, so that a rename in Python cannot change them.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

VERSION = 1  # of all messages and of the run folder's private files; a field with a default may be added within it

_Record = TypeVar("_Record")


class _Schema(NamedTuple):
    kind: Any
    name: str
    fields: dict[str, str]  # each field's name in Python, and its name in JSON
    is_stored: bool


_BY_NAME: dict[str, _Schema] = {}
_BY_KIND: dict[type, _Schema] = {}


class ProtocolError(ValueError):
    """Cut short, of another version, or not ours at all."""


def record(kind: type[_Record]) -> type[_Record]:
    fields = {field: field for field in _fields_of(kind)}
    _register(_Schema(kind, kind.__name__, fields, is_stored=False))
    return kind


def stored(name: str, /, *same: str, **renamed: str) -> Callable[[type[_Record]], type[_Record]]:
    """Takes the kind's stored name, and then each field's. Never change one: users' run folders hold them.

    A field that Python calls something else is given as `python_name="stored_name"`.
    """

    def register(kind: type[_Record]) -> type[_Record]:
        fields = _fields_of(kind)
        declared = [*same, *renamed]
        if sorted(declared) != sorted(fields):
            raise TypeError(f"{kind.__name__} has the fields {list(fields)}, but stored names for {declared}.")
        names = {field: renamed.get(field, field) for field in fields}
        if len(set(names.values())) < len(names):
            raise TypeError(f"Two fields of {kind.__name__} have the same stored name.")
        _register(_Schema(kind, name, names, is_stored=True))
        return kind

    return register


def _fields_of(kind: Any) -> tuple[str, ...]:
    return tuple(kind._fields)


def _register(schema: _Schema) -> None:
    if other := _BY_NAME.get(schema.name):
        raise TypeError(f"{schema.kind} and {other.kind} would both be written as {schema.name!r}.")
    _BY_NAME[schema.name] = schema
    _BY_KIND[schema.kind] = schema


def encode(value: object, *, for_storage: bool = False) -> bytes:
    """One line, without its end."""
    return json.dumps([VERSION, _plain(value, for_storage)], separators=(",", ":")).encode()


def decode(data: bytes | str) -> object:
    try:
        version, body = json.loads(data)
        if version == VERSION and isinstance(body, dict):
            return _typed(body)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ProtocolError(f"not a record ({type(error).__name__})") from None
    raise ProtocolError(f"not a record of version {VERSION}")


def decode_as(kind: type[_Record], data: bytes | str) -> _Record:
    value = decode(data)
    if not isinstance(value, kind):
        raise ProtocolError(f"a {type(value).__name__}, not a {kind.__name__}")
    return value


def _plain(value: Any, for_storage: bool) -> Any:
    if not isinstance(value, tuple):
        return value
    if not hasattr(value, "_fields"):
        return [_plain(item, for_storage) for item in value]
    schema = _BY_KIND.get(type(value))
    if schema is None:
        raise TypeError(f"{type(value).__name__} cannot be encoded. Mark it with codec.record or codec.stored.")
    if for_storage and not schema.is_stored:
        raise TypeError(f"{type(value).__name__} has no stored names. Mark it with codec.stored.")
    fields = {name: _plain(getattr(value, field), schema.is_stored) for field, name in schema.fields.items()}
    return {"@": schema.name, **fields}


def _typed(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_typed, value))
    if isinstance(value, dict):
        schema = _BY_NAME[value["@"]]
        return schema.kind(**{field: _typed(value[name]) for field, name in schema.fields.items() if name in value})
    return value
