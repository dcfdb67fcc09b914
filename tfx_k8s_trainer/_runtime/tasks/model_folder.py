"""Makes `serving_model_dir` when `run_fn` first writes a file into it. The Trainer's and the Tuner's tasks use this.

TFX's own Trainer does not make that folder, and modules rely on it: they call `os.makedirs` without `exist_ok`, copy
a tree there, or write a single file of that name. So it cannot be made ahead.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from tfx_k8s_trainer import _storage
from tfx_k8s_trainer._import_hooks import after_import


def make_on_first_write(folder: str) -> None:
    if _storage.is_uri(folder):
        return

    def before_write(path: object) -> None:
        if isinstance(path, (str, os.PathLike)) and os.path.dirname(os.path.normpath(path)) == folder:
            with contextlib.suppress(OSError):  # it exists, or else the write fails and says why
                os.makedirs(folder)

    def on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & os.O_CREAT:
            before_write(arguments[0])

    folder = os.path.normpath(folder)
    sys.addaudithook(on_audit_event)
    after_import("torch", functools.partial(_watch_torch_save, before_write))


def _watch_torch_save(before_write: Callable[[object], None]) -> None:
    """torch.save opens its file in C++, where Python's audit hooks see nothing."""
    serialization: Any = sys.modules.get("torch.serialization")
    original = getattr(serialization, "_open_zipfile_writer", None)
    if original is None:
        return

    def open_writer(path_or_buffer: object) -> Any:
        before_write(path_or_buffer)
        return original(path_or_buffer)

    serialization._open_zipfile_writer = open_writer
