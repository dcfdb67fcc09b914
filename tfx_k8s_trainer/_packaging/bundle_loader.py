"""Stands in the bundle under this package's name: it unpacks the package, and puts that in its own place.

It runs in the workers, and in any child of theirs that imports the package.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

PACKAGE = "tfx_k8s_trainer"
RUNTIME_FILE = "runtime.zip"
VERSION_FILE = "version"
REST_FILE = "tfx-k8s-trainer.zip"  # in the code archive: all modules that the bundle lacks
_SCRATCH_VARIABLE = "TFX_K8S_TRAINER_SCRATCH"  # as in the job spec, which cannot be imported yet


class _RestFinder:
    def __init__(self, archive: str) -> None:
        self._archive = archive

    def find_spec(self, name: str, path: object, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if not name.startswith(f"{PACKAGE}.") or not os.path.exists(self._archive):
            return None
        return importlib.machinery.PathFinder.find_spec(name, [os.path.join(self._archive, *name.split(".")[:-1])])


def _load(bundle: Any) -> None:
    version = bundle.get_data(VERSION_FILE).decode()
    folder = os.environ.get(_SCRATCH_VARIABLE) or _scratch_on_the_path() or _temporary_folder()
    runtime = os.path.join(folder, f"{version}-{RUNTIME_FILE}")
    if not os.path.exists(runtime):
        draft = f"{runtime}.{os.getpid()}"
        with open(draft, "wb") as file:
            file.write(bundle.get_data(RUNTIME_FILE))
        os.replace(draft, runtime)
    spec = importlib.machinery.PathFinder.find_spec(PACKAGE, [runtime])
    assert spec
    assert spec.loader
    package = importlib.util.module_from_spec(spec)
    sys.meta_path.append(_RestFinder(os.path.join(folder, "code", REST_FILE)))
    vars(package)["__version__"] = version
    sys.modules[PACKAGE] = package
    exec(spec.loader.get_code(PACKAGE), vars(package))  # type: ignore[attr-defined]


def _scratch_on_the_path() -> str | None:
    """For a child process that was given PYTHONPATH, and not the rest of the environment."""
    for code in map(os.path.dirname, sys.path):
        if os.path.exists(os.path.join(code, REST_FILE)):
            return os.path.dirname(code)
    return None


def _temporary_folder() -> str:
    import atexit
    import shutil
    import tempfile

    folder = tempfile.mkdtemp(prefix="tfx-k8s-trainer-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


if __name__ == PACKAGE:
    _load(__spec__.loader)
