"""Has one rank write a model that several save to the same path, while the others wait for it.

The ranks claim a write in the key-value store of TensorFlow's coordination service. That needs no rank which does
not save, so the chief may also save alone.
"""

from __future__ import annotations

import collections
import contextlib
import hashlib
import inspect
import itertools
import os
import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from tfx_k8s_trainer._frameworks.tensorflow import program, whole_batch
from tfx_k8s_trainer._frameworks.tensorflow.library import Library
from tfx_k8s_trainer._frameworks.tensorflow.patching import patch

_WAIT_MILLISECONDS = 500  # TensorFlow keeps Python's other threads waiting too
_FAILED = "failed"

_writes: collections.Counter[tuple[str, int]] = collections.Counter()
_thread = threading.local()


def install() -> None:
    write_once(tf.saved_model, "save", "export_dir")


def install_for(library: Library) -> None:
    for name in ("save", "save_weights", "export"):
        write_once(library.keras.Model, name, "filepath")
    for module in (library.keras.saving, library.keras.models):
        write_once(module, "save_model", "filepath")


def write_once(owner: Any, name: str, parameter: str) -> None:
    """Patches a function that writes to the path in its `parameter`."""

    @patch(owner, name, takes=(parameter,))
    def write(stock: Any, *args: Any, **kwargs: Any) -> Any:
        path = inspect.signature(stock).bind(*args, **kwargs).arguments[parameter]
        return once(path, lambda: stock(*args, **kwargs))


def once(path: Any, write: Callable[[], Any]) -> Any:
    """Returns when `path` holds what `write` writes, as this rank sees it."""
    is_nested = getattr(_thread, "is_writing", False)
    if is_nested or not isinstance(path, (str, os.PathLike)) or whole_batch.has_replica_state():
        return write()
    path = os.fspath(path)
    moment = (path, program.current().steps)
    _writes[moment] += 1
    name = hashlib.sha256(repr((moment, _writes[moment])).encode()).hexdigest()
    store = context.context()
    # A rank that does not see the writer's files has a disk of its own, and claims the next turn.
    for turn in itertools.count():
        key = f"tfx-k8s-trainer/{name}/{turn}"
        try:
            store.set_config_key_value(f"{key}/claimed", str(program.current().rank))
        except tf.errors.AlreadyExistsError:
            if _wait_for(f"{key}/written") == _describe(path):
                return None
        else:
            return _write_and_tell(f"{key}/written", path, write)
    raise AssertionError


def _write_and_tell(key: str, path: str, write: Callable[[], Any]) -> Any:
    outcome = _FAILED
    _thread.is_writing = True
    try:
        with whole_batch.scope():  # no variable is read with the help of a rank that is waiting for us
            result = write()
        outcome = _describe(path)
        return result
    finally:
        _thread.is_writing = False
        context.context().set_config_key_value(key, outcome)


def _wait_for(key: str) -> str:
    """If the writer dies, the attempt ends, and this process with it."""
    while True:
        with contextlib.suppress(tf.errors.DeadlineExceededError):
            return str(context.context().get_config_key_value(key, _WAIT_MILLISECONDS))


def _describe(path: str) -> str:
    """The names, sizes and times of what was written. TensorFlow's own checkpoints take `path` as a prefix."""
    files = [path, f"{path}.index"]
    try:
        if tf.io.gfile.isdir(path):
            files = sorted(f"{folder}/{name}" for folder, _, names in tf.io.gfile.walk(path) for name in names)
        stats = [(file, tf.io.gfile.stat(file)) for file in files if tf.io.gfile.exists(file)]
    except tf.errors.OpError:  # the writer has moved on, or TensorFlow does not know this store
        return f"unknown to rank {program.current().rank}"
    return hashlib.sha256(repr([(file, stat.length, stat.mtime_nsec) for file, stat in stats]).encode()).hexdigest()
