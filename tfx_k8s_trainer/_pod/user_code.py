"""Imports the user's module from the unpacked code archive."""

from __future__ import annotations

import ast
import contextlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from tfx_k8s_trainer._pod.briefing import Task
from tfx_k8s_trainer._pod.failure import SetupError

# The two folders of the archive. TFX puts the files beside the module last on sys.path, where one called
# random.py or jax.py does no harm. The project's packages won the import in the executor, so they go first.
BESIDE = "beside"
PROJECT = "project"


class UserCode:
    def __init__(self, folder: str, task: Task) -> None:
        self._task = task
        self._project, self._beside = os.path.join(folder, PROJECT), os.path.join(folder, BESIDE)

    def put_on_path(self, archive: str, search_path: Sequence[str]) -> None:
        sys.path.insert(1, self._project)
        sys.path += [self._beside, *(entry for entry in search_path if entry not in sys.path)]
        inherited = os.environ.get("PYTHONPATH")
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [archive, self._project, inherited]))

    def import_dependencies(self) -> None:
        """Runs the import statements that open the module, up to the first that could run code of the user's.

        The module itself must wait for the other workers, as it may start a rendezvous.
        """
        source = self._file(self._beside, self._task.module) or self._file(self._project, self._task.module)
        if not source or "." in self._task.module:  # a package's __init__ would come first
            return
        # Any error comes back, with its traceback, when the module is imported.
        with contextlib.suppress(Exception), open(source, "rb") as file:
            for statement in ast.parse(file.read()).body:
                if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
                    continue
                names = imported_names(statement)
                if not names or any(self._is_shipped(name.partition(".")[0]) for name in names):
                    return
                exec(compile(ast.Module([statement], []), source, "exec"), {})

    def load(self) -> Callable[[Any], object]:
        function: Callable[[Any], object] | None = getattr(self._import(), self._task.function, None)
        if not callable(function):
            summary = f"found no function {self._task.function} in the module {self._task.module}"
            raise SetupError(summary, "Define it at the module's top level.")
        return function

    def _import(self) -> ModuleType:
        name = self._task.module
        source = os.path.join(self._beside, f"{name}.py")
        if not os.path.isfile(source):
            return importlib.import_module(name)
        found = None if "." in name or name in sys.modules else importlib.util.find_spec(name)
        if found and found.origin == source:
            return importlib.import_module(name)
        # The name is taken, or is none that an import could spell. A copy can be imported by child processes too.
        with open(source, "rb") as original, open(os.path.join(self._beside, f"_{os.getpid()}_user.py"), "wb") as copy:
            copy.write(original.read())
        importlib.invalidate_caches()
        return importlib.import_module(f"_{os.getpid()}_user")

    def _is_shipped(self, name: str) -> bool:
        return bool(self._file(self._beside, name) or self._file(self._project, name)) or os.path.isdir(
            os.path.join(self._project, name)
        )

    @staticmethod
    def _file(folder: str, module: str) -> str | None:
        path = os.path.join(folder, f"{module}.py")
        return path if os.path.isfile(path) else None


def imported_names(node: ast.AST) -> list[str]:
    """The modules that an absolute import statement names; none for any other node."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom) and node.module and not node.level:
        return [node.module]
    return []
