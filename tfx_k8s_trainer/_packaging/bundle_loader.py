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
DRIVER_FILE = "driver.zip"  # in the code archive
_SCRATCH_VARIABLE = "TFX_K8S_TRAINER_SCRATCH"  # as in the job spec, which cannot be imported yet


def _load(bundle: Any) -> None:
    version = bundle.get_data(VERSION_FILE).decode()
    folder = os.environ.get(_SCRATCH_VARIABLE) or _temporary_folder()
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
    package.__path__.append(os.path.join(folder, "code", DRIVER_FILE, PACKAGE))
    vars(package)["__version__"] = version
    sys.modules[PACKAGE] = package
    exec(spec.loader.get_code(PACKAGE), vars(package))  # type: ignore[attr-defined]


def _temporary_folder() -> str:
    """For a child process that was given an environment of its own."""
    import atexit
    import shutil
    import tempfile

    folder = tempfile.mkdtemp(prefix="tfx-k8s-trainer-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


if __name__ == PACKAGE:
    _load(__spec__.loader)
