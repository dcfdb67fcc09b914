"""Typed records as JSON. A record is a NamedTuple of JSON's scalars, tuples and other records."""

from __future__ import annotations

import json
from typing import Any, TypeVar

VERSION = 1  # of all messages and of the run folder's private files; a field with a default may be added within it

_Record = TypeVar("_Record")
_KINDS: dict[str, Any] = {}


class ProtocolError(ValueError):
    """Cut short, of another version, or not ours at all."""


def record(kind: type[_Record]) -> type[_Record]:
    _KINDS[kind.__name__] = kind
    return kind


def encode(value: object) -> bytes:
    """One line, without its end."""
    return json.dumps([VERSION, _plain(value)], separators=(",", ":")).encode()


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


def _plain(value: Any) -> Any:
    if not isinstance(value, tuple):
        return value
    if not hasattr(value, "_fields"):
        return [_plain(item) for item in value]
    return {"@": type(value).__name__, **{name: _plain(getattr(value, name)) for name in value._fields}}


def _typed(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_typed, value))
    if isinstance(value, dict):
        kind = _KINDS[value["@"]]
        return kind(**{name: _typed(item) for name, item in value.items() if name in kind._fields})
    return value
