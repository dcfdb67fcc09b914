"""Finds a Python on which the locked wheels run, or installs one from conda-forge. `packages` calls it."""

from __future__ import annotations

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from dev.environment.tools import TOOLS, SetupError, build_once, conda_install

VERSION = "3.11"  # TFX offers kfp only below 3.12.
_CONDA_PYTHON = "python=3.11.17"
_GLIBC = (2, 39)  # What the Linux wheels of ml-metadata and tensorflow-data-validation need.
_GLIBC_PACKAGES = ("sysroot_linux-64=2.39", "patchelf")
# The launcher loads these itself, so that no extension module can pull in the system's older copies.
_PRELOADED = ("libstdc++.so.6", "libgcc_s.so.1", "libm.so.6", "libpthread.so.0", "libdl.so.2", "librt.so.1")


def suitable_python() -> Path:
    """The machine's own Python where it suits, otherwise conda-forge's."""
    if _glibc_is_too_old():
        return _python_on_newer_glibc()
    if platform.python_version().startswith(f"{VERSION}.") and _has_headers():
        return Path(sys.base_prefix, "bin", f"python{VERSION}")
    prefix = build_once(TOOLS / "python", [_CONDA_PYTHON], lambda folder: _install(folder, [_CONDA_PYTHON]))
    return prefix / "bin" / f"python{VERSION}"


def compiler_environment() -> dict[str, str]:
    """Variables that give a C++ compiler, for pyfarmhash: TFX needs it and it has no wheel."""
    if sys.platform != "linux" or shutil.which("g++"):
        return {}
    prefix = build_once(TOOLS / "compiler", ["gxx=13"], lambda folder: conda_install(folder, ["gxx=13"]))
    return {"PATH": f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}"}


def _install(prefix: Path, specs: list[str]) -> None:
    conda_install(prefix, specs)
    # Part of the bytecode comes stale, and a pod, which cannot write there, would compile it at every start.
    compile_all = ["-m", "compileall", "-q", "-x", "/tests?/", str(prefix / "lib" / f"python{VERSION}")]
    subprocess.run([str(prefix / "bin" / f"python{VERSION}"), *compile_all], check=True)


def _has_headers() -> bool:
    return Path(sys.base_prefix, "include", f"python{VERSION}", "Python.h").exists()


def _glibc_is_too_old() -> bool:
    if sys.platform != "linux":
        return False
    name, version = platform.libc_ver()
    if name != "glibc" or platform.machine() != "x86_64":
        raise SetupError("TFX's Linux wheels are built for x86-64 with glibc, which this machine is not.")
    return tuple(int(part) for part in version.split(".")[:2]) < _GLIBC


def _python_on_newer_glibc() -> Path:
    """Only the launcher of a private interpreter is patched: no wheel and no system library changes."""
    specs = [_CONDA_PYTHON, "libstdcxx", *_GLIBC_PACKAGES]

    def build(prefix: Path) -> None:
        _install(prefix, specs)
        glibc = prefix / "x86_64-conda-linux-gnu" / "sysroot" / "lib64"
        launcher = prefix / "bin" / f"python{VERSION}"
        # The installed file may be a hard link into conda's cache, which must stay as it is.
        patched = Path(shutil.copy(launcher, launcher.with_name("python.patched")))
        search_path = f"{glibc}:{prefix / 'lib'}:/usr/lib/x86_64-linux-gnu:/usr/lib64"
        for change in (
            ["--set-interpreter", str(glibc / "ld-linux-x86-64.so.2")],
            *(["--add-needed", library] for library in (*_PRELOADED, "libutil.so.1")),
            ["--force-rpath", "--set-rpath", search_path],
        ):
            subprocess.run([prefix / "bin" / "patchelf", *change, patched], check=True)
        patched.replace(launcher)
        subprocess.run([launcher, "-c", "import ctypes, sqlite3, ssl"], check=True)

    return build_once(TOOLS / "python", specs, build) / "bin" / f"python{VERSION}"
