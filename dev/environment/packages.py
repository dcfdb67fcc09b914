"""Installs the locked packages into `.venv`, and writes the lock, by running uv."""

from __future__ import annotations

import hashlib
import os
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path
from subprocess import PIPE

from dev.environment import interpreter
from dev.environment.tools import CHECKOUT, build_once, exclusive, uv

VENV = CHECKOUT / ".venv"
_LOCK = Path("dev", "requirements.lock")
_TORCH = "torch==2.13.0"
# uv's --quiet would hide its progress along with these hundreds of lines.
_LINES_FOR_EACH_PACKAGE = (" + ", " ~ ", " Downloaded ")


def install(extras: Collection[str]) -> None:
    """Makes `.venv` hold the package, editable, with at least these extras."""
    python = interpreter.suitable_python()
    build_once(VENV, [str(python)], lambda folder: _uv("venv", "--quiet", "--python", str(python), str(folder)))
    with exclusive("packages"):
        stamp = VENV / ".installed"
        inputs = hashlib.sha256(b"".join((CHECKOUT / name).read_bytes() for name in ("pyproject.toml", _LOCK)))
        digest, *installed = stamp.read_text().split() if stamp.exists() else [""]
        if digest == inputs.hexdigest() and set(extras) <= set(installed):
            return
        wanted = sorted({*extras, *installed})
        # The lock constrains rather than lists, so one file serves every set of extras.
        _uv(
            *("pip", "install", "--python", str(VENV), "--compile-bytecode", "--constraints", str(_LOCK)),
            *("--editable", f".[{','.join(wanted)}]"),
            **interpreter.compiler_environment(),
        )
        stamp.write_text(" ".join([inputs.hexdigest(), *wanted]))


def lock(upgrade: bool) -> None:
    """Pins every extra."""
    _uv(
        *("pip", "compile", "pyproject.toml", "--quiet", "--all-extras", "--output-file", str(_LOCK)),
        *("--python", str(interpreter.suitable_python()), "--python-platform", "x86_64-manylinux_2_39"),
        *("--constraints", "-", "--no-annotate", "--custom-compile-command", "make lock"),
        *(["--upgrade"] if upgrade else []),
        stdin=_TORCH,
    )


def _uv(*arguments: str, stdin: str = "", **variables: str) -> None:
    # uv reads none of pip's settings; a mirror that pip was given should serve here too.
    mirror = {"UV_DEFAULT_INDEX": os.environ["PIP_INDEX_URL"]} if os.environ.get("PIP_INDEX_URL") else {}
    environment = {"UV_HTTP_TIMEOUT": "300", **mirror, **os.environ, **variables}
    command = [str(uv()), *arguments]
    with subprocess.Popen(command, cwd=CHECKOUT, env=environment, stdin=PIPE, stderr=PIPE, text=True) as process:
        assert process.stdin
        assert process.stderr
        with process.stdin:
            process.stdin.write(stdin)
        for line in process.stderr:
            if not line.startswith(_LINES_FOR_EACH_PACKAGE):
                print(line, end="", file=sys.stderr, flush=True)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
