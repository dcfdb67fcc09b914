"""Runs an action just before or after a library is imported, through a finder on `sys.meta_path`.

`_triton` uses it in every process that imports this package. In a rank, the frameworks' adapters do too.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_Action = Callable[[], object]

_before: dict[str, list[_Action]] = {}
_after: dict[str, list[_Action]] = {}
_held: set[str] = set()  # loaded ahead by the fork server, and not yet imported by the program


def before_import(name: str, action: _Action) -> None:
    """Runs `action` just before the module is loaded, and never if it is loaded already."""
    if name not in sys.modules:
        _add(_before, name, action)


def after_import(name: str, action: _Action) -> None:
    """Runs `action` once the program has imported the module, which may be now. If it raises, the import fails."""
    if imported(name) is not None:
        action()
    else:
        _add(_after, name, action)


def imported(name: str) -> Any:
    """The module if the program has imported it, or else None."""
    return None if name in _held else sys.modules.get(name)


def hold(names: Collection[str]) -> None:
    """These modules are loaded, but count as imported only from `release` on."""
    _held.update(names)


def release(names: Collection[str]) -> None:
    _held.difference_update(names)
    for name in names:
        _run_after(name)


def _run_after(name: str) -> None:
    for action in _after.get(name, []):
        action()
    _after.pop(name, None)  # only now, so that a second import after a failed action fails too


def _add(actions: dict[str, list[_Action]], name: str, action: _Action) -> None:
    actions.setdefault(name, []).append(action)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def find_after(hook: Any, name: str, path: Sequence[str] | None, target: ModuleType | None) -> ModuleSpec | None:
    """Asks the finders that follow `hook`. An earlier one may also be a hook, and may be its caller."""
    for finder in sys.meta_path[sys.meta_path.index(hook) + 1 :]:
        spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
        if spec is not None:
            return spec
    return None


class LoaderProxy:
    """Stands in for a module's loader until the module runs, so that the module never sees it."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> Any:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        spec = module.__spec__
        assert spec is not None
        module.__loader__ = spec.loader = self._loader
        self._loader.exec_module(module)


class _Finder:
    """Leaves the search to the other finders. A search alone runs no action, as libraries probe for each other."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _before and name not in _after:
            return None
        spec = find_after(self, name, path, target)
        if spec is not None and spec.loader is not None:
            spec.loader = _LoaderWithActions(spec.loader, name)  # type: ignore[assignment]
        return spec


class _LoaderWithActions(LoaderProxy):
    def __init__(self, loader: Any, name: str) -> None:
        super().__init__(loader)
        self._name = name

    def create_module(self, spec: ModuleSpec) -> Any:
        for action in _before.pop(self._name, []):
            action()
        return super().create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _run_after(self._name)


_FINDER = _Finder()
