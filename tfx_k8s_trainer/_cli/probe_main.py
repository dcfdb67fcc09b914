"""Runs in the probe pod, as the archive's __main__: the standard library only, and Python 3.9 or newer.

Its findings are its termination message, which holds 4 KiB.
"""

from __future__ import annotations

import contextlib
import json
import os
import platform
import subprocess
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tfx_k8s_trainer._pod.briefing import Briefing

_OLDEST_PYTHON = (3, 9)
_MAX_MESSAGE_BYTES = 1200


def _framework(name: str) -> tuple[str, str]:
    from tfx_k8s_trainer import _frameworks

    module = _frameworks.load(name).module
    # In a child, since a library that was built for another processor kills its process.
    command = [sys.executable, "-c", f"import {module}; print({module}.__version__)"]
    child = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if child.returncode == 0:
        return "ok", f"{module} {child.stdout.split()[-1]} imports."
    said = child.stderr.strip().rpartition("\n")[2][:300] if child.returncode > 0 else f"signal {-child.returncode}"
    return "failed", f"The image cannot import {module} ({said}). Install it there, or change image or framework."


def _storage_of(brief: Briefing) -> tuple[str, str]:
    from tfx_k8s_trainer import _storage
    from tfx_k8s_trainer._errors import ConfigError
    from tfx_k8s_trainer._pod import arrival
    from tfx_k8s_trainer._pod.failure import SetupError

    def try_writing(folder: str) -> None:
        while not _storage.is_uri(folder) and not os.path.isdir(folder):  # makes nothing that would stay
            folder = os.path.dirname(folder)
        trial = _storage.join(folder, f".{brief.name}")
        try:
            _storage.write(_storage.join(trial, "written"), b"probe")
            _storage.read(_storage.join(trial, "written"))
        except OSError as error:
            raise arrival.storage_error(brief, "write to", folder, error) from None
        finally:
            with contextlib.suppress(OSError):
                _storage.remove(trial)

    has_ticket, root = brief.task.fn_args["has_ticket"], os.path.dirname(brief.run_dir)
    try:
        if has_ticket:
            arrival.read_ticket(brief)
        try_writing(brief.run_dir)
        if not brief.checkpoint_dir.startswith(brief.run_dir):
            try_writing(brief.checkpoint_dir)
    except SetupError as error:
        return "failed", f"The pod {error.summary.replace(brief.run_dir, root)}. {error.cure}"
    except ConfigError as error:
        return "failed", str(error)
    finally:
        with contextlib.suppress(OSError, ConfigError):  # `doctor` may have been killed
            _storage.remove(brief.run_dir)
    if has_ticket:
        return "ok", f"The pod reads what this machine writes in {root}, and can write there."
    return "warning", f"The pod can write to {root}, but this machine lacks it. Run the pipeline where it is mounted."


def _findings() -> list[tuple[str, str, str]]:
    python = f"Python {platform.python_version()}."
    if sys.version_info < _OLDEST_PYTHON:
        return [("image", "failed", f"It has {python} Use an image with 3.9 or newer.")]
    from tfx_k8s_trainer._pod import briefing

    brief = briefing.load(os.path.dirname(sys.argv[0]))
    storage = [("storage", *_storage_of(brief))] if brief.task.fn_args["has_root"] else []
    return [
        ("image", "ok", f"{brief.task.fn_args['image']} has {python}"),
        *storage,
        ("framework", *_framework(brief.framework)),
    ]


def _main() -> None:
    found = [(*head, text.encode()[:_MAX_MESSAGE_BYTES].decode(errors="ignore")) for *head, text in _findings()]
    with open("/dev/termination-log", "w", encoding="utf-8") as message:
        json.dump(found, message, ensure_ascii=False)


if __name__ == "__main__":
    _main()
