"""Runs an action just before or after a library is imported, through a finder on `sys.meta_path`.

`_triton` uses it, in every process that imports this package.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_Action = Callable[[], object]

_before: dict[str, list[_Action]] = {}
_after: dict[str, list[_Action]] = {}


def before_import(name: str, action: _Action) -> None:
    """Runs `action` just before the module is loaded, and never if it is loaded already."""
    if name not in sys.modules:
        _add(_before, name, action)


def after_import(name: str, action: _Action) -> None:
    """Runs `action` once the module is loaded, which may be now. If it raises, the import fails."""
    if name in sys.modules:
        action()
    else:
        _add(_after, name, action)


def _add(actions: dict[str, list[_Action]], name: str, action: _Action) -> None:
    actions.setdefault(name, []).append(action)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


class _Finder:
    """Leaves the search to the other finders. A search alone runs no action, as libraries probe for each other."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _before and name not in _after:
            return None
        # Only the finders after this one: an earlier one may also be a hook, and may be our caller.
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target)
            if spec is not None and spec.loader is not None:
                spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> Any:
        for action in _before.pop(spec.name, []):
            action()
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        spec = module.__spec__
        assert spec is not None
        module.__loader__ = spec.loader = self._loader
        self._loader.exec_module(module)
        for action in _after.get(spec.name, []):
            action()
        _after.pop(spec.name, None)  # only now, so that a second import after a failed action fails too


_FINDER = _Finder()
