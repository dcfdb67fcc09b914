"""Walks the containers of a training state, and tells which framework it belongs to."""

from __future__ import annotations

import collections
import copy
import dataclasses
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

Place = tuple[Any, ...]  # the keys, indexes and field names that lead from the state to a part


def name_of(place: Place) -> str:
    return ".".join(map(str, place)) or "state"


def children(value: Any) -> dict[Any, Any] | None:
    """By key, index or field name. None if the value is no container."""
    if isinstance(value, (dict, collections.UserDict)):
        return dict(value.items())
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    if isinstance(value, types.SimpleNamespace):
        return dict(vars(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        return {name: getattr(value, name) for name in (*fields, *getattr(value, "__dict__", ()))}
    return None


def with_children(container: Any, parts: Mapping[Any, Any]) -> Any:
    """A copy of the container that holds these parts."""
    if isinstance(container, tuple):
        make = getattr(container, "_make", type(container))
        return make(parts.values())
    result = copy.copy(container)
    for key, part in parts.items():
        if isinstance(container, (dict, collections.UserDict, list)):
            result[key] = part
        else:
            object.__setattr__(result, key, part)  # a dataclass may be frozen
    return result


def walk(value: Any, place: Place = (), outer: tuple[int, ...] = ()) -> Iterator[tuple[Place, Any]]:
    """The value and all that it holds. A container that holds itself is entered once."""
    yield place, value
    if id(value) not in outer:
        for key, part in (children(value) or {}).items():
            yield from walk(part, (*place, key), (*outer, id(value)))


def has_state_dict(value: Any) -> bool:
    return hasattr(type(value), "state_dict")


def libraries_of(kind: type) -> frozenset[str]:
    """Those that define the class and its bases."""
    return frozenset(str(base.__module__).partition(".")[0] for base in kind.__mro__)


def framework_in(state: Any) -> str | None:
    """The one whose objects can be seen in it."""
    libraries = {library for kind in {type(part) for _, part in walk(state)} for library in libraries_of(kind)}
    for name in ("torch", "tensorflow"):
        if name in libraries:
            return name
    return "jax" if libraries & {"jax", "jaxlib"} else None


def framework_of(state: Any) -> str:
    """An imported framework's objects may hide in a pytree or behind a `state_dict`, or join the state later."""
    if name := framework_in(state):
        return name
    if "torch" in sys.modules and any(has_state_dict(part) for _, part in walk(state)):
        return "torch"
    return next((name for name in ("jax", "torch", "tensorflow") if name in sys.modules), "plain")
