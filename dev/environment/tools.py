"""The installers (uv, py-rattler) and what they fetch from conda-forge, all kept in `.tools`."""

from __future__ import annotations

import contextlib
import fcntl
import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
TOOLS = (CHECKOUT / ".tools").resolve()  # Checkouts that link to one folder must not rebuild it in turn.
_INSTALLERS = ("uv==0.13.15", "py-rattler>=0.15,<=0.30.0")  # A range, since the newest needs Python 3.10.


class SetupError(Exception):
    """The machine lacks something that cannot be fetched."""


@contextlib.contextmanager
def exclusive(name: str) -> Iterator[None]:
    """Keeps two commands that were started together from building the same thing."""
    TOOLS.mkdir(exist_ok=True)
    with open(TOOLS / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def is_built(folder: Path, recipe: Sequence[str]) -> bool:
    stamp = folder / ".recipe"
    # Programs and scripts hold absolute paths, so a moved folder counts as not built.
    return stamp.exists() and stamp.read_text().splitlines() == [str(folder), *recipe]


def build_once(folder: Path, recipe: Sequence[str], build: Callable[[Path], object]) -> Path:
    """Builds `folder` afresh unless the same recipe has already been finished there."""
    with exclusive(folder.name):
        if not is_built(folder, recipe):
            print(f"Setting up {folder}: {', '.join(recipe)}", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)
            build(folder)
            (folder / ".recipe").write_text("\n".join([str(folder), *recipe]))
    return folder


def uv() -> Path:
    return _installers() / "bin" / "uv"


def conda_install(prefix: Path, specs: Sequence[str]) -> None:
    script = Path(__file__).with_name("conda_forge.py")
    environment = {**os.environ, "PYTHONPATH": str(_installers())}
    subprocess.run([sys.executable, script, prefix, *specs], env=environment, check=True)


def _installers() -> Path:
    # Both are compiled for any Python 3, so one copy serves the machine's interpreter and ours.
    def install(folder: Path) -> None:
        pip = [_python_with_pip(), "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        environment = {**os.environ, "PIP_ROOT_USER_ACTION": "ignore", "PIP_REQUIRE_VIRTUALENV": "0", "PIP_USER": "0"}
        subprocess.run([*pip, "--target", str(folder), *_INSTALLERS], env=environment, check=True)

    return build_once(TOOLS / "installers", _INSTALLERS, install)


def _python_with_pip() -> str:
    if importlib.util.find_spec("pip"):
        return sys.executable
    if not importlib.util.find_spec("ensurepip"):
        raise SetupError(f"{sys.executable} has neither pip nor ensurepip. On Debian or Ubuntu, install python3-venv.")
    subprocess.run([sys.executable, "-m", "venv", "--clear", TOOLS / "pip"], check=True)
    return str(TOOLS / "pip" / "bin" / "python")
