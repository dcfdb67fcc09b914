"""Notes in the import log which libraries a rank imports, for as long as its fork server could import them alike.

It stops for good at the first import that might depend on what the program has done. Later ones may build on that.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

from tfx_k8s_trainer import _debug, _import_hooks
from tfx_k8s_trainer._runtime.rank import fork_safety, import_draws
from tfx_k8s_trainer._runtime.rank.import_conditions import ImportConditions
from tfx_k8s_trainer._runtime.rank.import_log import ImportLog, SeenImport

_LIBRARY_FOLDERS = ("/site-packages/", "/dist-packages/")


class _Before(NamedTuple):
    """The state of the process as an import begins."""

    generators: import_draws.States
    torch_generator: list[int] | None
    started: list[str]


class ImportRecorder:
    """A finder that leaves the search to the others. Of nested imports of libraries, it notes only the outermost."""

    def __init__(self, log: ImportLog, conditions: ImportConditions, packages_folder: str) -> None:
        self._log = log
        self._conditions = conditions
        self._packages_folder = packages_folder
        self._known_modules = set(sys.modules.copy())
        self._thread = threading.local()
        self._is_recording = True
        self._watches_numpy = False

    def start(self) -> None:
        sys.meta_path.insert(0, self)

    def stop(self) -> None:
        self._is_recording = False  # another thread may be going through sys.meta_path, so it stays there

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not self._is_recording or getattr(self._thread, "before", None) or target is not None:
            return None
        spec = _import_hooks.find_after(self, name, path, target)
        if spec is None or not hasattr(spec.loader, "exec_module"):
            return spec
        if is_library(spec.origin, self._packages_folder):
            spec.loader = _RecordingLoader(spec.loader, self, name)  # type: ignore[assignment]
        return spec

    def run(self, name: str, work: Callable[[], Any], is_last_part: bool) -> Any:
        """An import has two parts, and a compiled module may do its work in either."""
        if not self._is_recording or getattr(self._thread, "before", None):
            return work()
        if change := self._conditions.change() or self._stand_in(name):
            self._give_up(name, f"the program has changed {change}")
            return work()
        self._thread.before = before = _Before(import_draws.states(), _torch_generator(), fork_safety.started())
        if not self._watches_numpy:  # only now, so that it follows the hook by which an adapter seeds NumPy
            self._watches_numpy = True
            _import_hooks.after_import(import_draws.NUMPY, self._note_numpy)
        try:
            result = work()
        finally:
            self._thread.before = None
            if reason := self._why_not_ahead(before):
                self._give_up(name, reason)
            if self._is_recording:
                self._conditions.accept()
        if is_last_part and self._is_recording:
            self._log.add(SeenImport(name, import_draws.since(before.generators)))
        return result

    def _note_numpy(self) -> None:
        """Its generator may first appear within an import."""
        if before := getattr(self._thread, "before", None):
            before.generators.update({**import_draws.states(), **before.generators})

    def _give_up(self, name: str, reason: str) -> None:
        _debug.note(f"A restarted rank imports {name} and all later libraries itself: {reason}.")
        self.stop()

    def _new_modules(self) -> dict[str, object]:
        modules = sys.modules.copy()
        names = modules.keys() - self._known_modules
        self._known_modules.update(names)
        return {name: modules[name] for name in names}

    def _stand_in(self, importing: str) -> str | None:
        """As in `sys.modules["sqlite3"] = pysqlite3`. multiprocessing makes one for `__main__`."""
        for name, module in self._new_modules().items():
            if "." in name or name.startswith("_") or name == importing:
                continue
            if getattr(_attribute(module, "__spec__"), "name", None) != name:
                return f"sys.modules[{name!r}]"
        return None

    def _why_not_ahead(self, before: _Before) -> str | None:
        if any(self._conditions.is_users(module_file(module)) for module in self._new_modules().values()):
            return "it imports the user's code"
        if fork_safety.started() != before.started:
            return "it starts a framework"
        if before.torch_generator not in (None, _torch_generator()):
            return "it uses PyTorch's random generator"
        return None


class _RecordingLoader(_import_hooks.LoaderProxy):
    def __init__(self, loader: Any, recorder: ImportRecorder, name: str) -> None:
        super().__init__(loader)
        self._recorder = recorder
        self._name = name

    def create_module(self, spec: ModuleSpec) -> Any:
        create = super().create_module
        return self._recorder.run(self._name, lambda: create(spec), is_last_part=False)

    def exec_module(self, module: ModuleType) -> None:
        execute = super().exec_module
        self._recorder.run(self._name, lambda: execute(module), is_last_part=True)


def is_library(path: object, packages_folder: str) -> bool:
    return isinstance(path, str) and any(folder in path for folder in (*_LIBRARY_FOLDERS, f"{packages_folder}/"))


def module_file(module: object) -> object:
    return _attribute(module, "__file__")


def _attribute(module: object, name: str) -> Any:
    """Without running code of the module's own, as a lazy one acts when it is touched."""
    return object.__getattribute__(module, "__dict__").get(name) if issubclass(type(module), ModuleType) else None


def _torch_generator() -> list[int] | None:
    with _debug.swallowed(AttributeError):  # another thread is still importing it
        if torch := _import_hooks.imported("torch"):
            return list(torch.default_generator.get_state().tolist())
    return None
