"""Lists folders and reads ranges of bytes, on paths and URIs alike, for `files`, the sources and the cache.

It calls the operating system, fsspec or TensorFlow's file API. Failures are OSErrors.
"""

from __future__ import annotations

import contextlib
import functools
import os
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from tfx_k8s_trainer import _storage
from tfx_k8s_trainer._debug import swallowed

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_REQUESTS_AT_ONCE = 16
_QUICK_SECONDS = 0.005
_BUSY_MACHINE = 4  # work may take this many times its processor time


class FolderEntry(NamedTuple):
    path: str
    is_folder: bool
    size: int
    tag: str  # changes with the content, if the store has such a thing
    modified: str

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


def entry(path: str) -> FolderEntry | None:
    with swallowed(FileNotFoundError, NotADirectoryError), _store(path) as store:
        return store.entry(path)
    return None


def entries(folder: str) -> list[FolderEntry]:
    """What is in the folder; nothing if it does not exist."""
    with swallowed(FileNotFoundError, NotADirectoryError), _store(folder) as store:
        return store.entries(folder)
    return []


def read(path: str, start: int, stop: int) -> bytes:
    """In one request. Fewer bytes if the file ends sooner."""
    if start >= stop:
        return b""
    with _store(path) as store:
        return store.read(path, start, stop)


def for_each(function: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """In threads only if the time goes in waiting, as on object stores and mounted buckets. They cost memory."""
    results: list[_Result] = []
    started, worked = time.monotonic(), time.thread_time()
    for done, item in enumerate(items):
        if time.monotonic() - started > _QUICK_SECONDS * (done + 2) + _BUSY_MACHINE * (time.thread_time() - worked):
            with ThreadPoolExecutor(_REQUESTS_AT_ONCE, "worker.batches") as threads:
                return [*results, *threads.map(function, items[done:])]
        results.append(function(item))
    return results


class _Paths:
    """Needs no library, as the image may have none."""

    def entry(self, path: str) -> FolderEntry:
        found = os.stat(path)
        return FolderEntry(path, stat.S_ISDIR(found.st_mode), found.st_size, "", str(found.st_mtime_ns))

    def entries(self, folder: str) -> list[FolderEntry]:
        found = (entry(os.path.join(folder, name)) for name in os.listdir(folder or "."))
        return [each for each in found if each]

    def read(self, path: str, start: int, stop: int) -> bytes:
        with open(path, "rb") as file:
            file.seek(start)
            return file.read(stop - start)


class _Fsspec:
    def __init__(self, filesystem: Any) -> None:
        self._filesystem = filesystem

    def entry(self, path: str) -> FolderEntry:
        self._filesystem.invalidate_cache()
        return self._described(path, self._filesystem.info(path))

    def entries(self, folder: str) -> list[FolderEntry]:
        self._filesystem.invalidate_cache()
        listing = self._filesystem.ls(folder, detail=True)
        self._filesystem.invalidate_cache()  # the user's code shares this instance
        itself = self._filesystem._strip_protocol(folder).strip("/")  # listed where an empty object marks the folder
        below = {info["name"].strip("/"): info for info in listing}
        below.pop(itself, None)
        return [self._described(_storage.join(folder, name.rpartition("/")[2]), info) for name, info in below.items()]

    def read(self, path: str, start: int, stop: int) -> bytes:
        return bytes(self._filesystem.cat_file(path, start=start, end=stop))

    def _described(self, path: str, info: dict[str, Any]) -> FolderEntry:
        if info.get("islink") and info["type"] == "other":  # a listing does not follow links
            info = self._filesystem.info(path)
        tag = info.get("generation") or info.get("ETag") or info.get("etag") or ""
        modified = info.get("mtime") or info.get("created") or ""
        return FolderEntry(path, info["type"] == "directory", int(info.get("size") or 0), str(tag), str(modified))


class _TensorFlowFiles:
    def __init__(self) -> None:
        import tensorflow as tf

        self._gfile = tf.io.gfile

    def entry(self, path: str) -> FolderEntry:
        if self._gfile.isdir(path):
            return FolderEntry(path, True, 0, "", "")
        found = self._gfile.stat(path)
        return FolderEntry(path, False, found.length, "", str(found.mtime_nsec))

    def entries(self, folder: str) -> list[FolderEntry]:
        paths = [_storage.join(folder, name.strip("/")) for name in self._gfile.listdir(folder)]
        return [each for each in for_each(entry, paths) if each]

    def read(self, path: str, start: int, stop: int) -> bytes:
        with self._gfile.GFile(path, "rb") as file:
            file.seek(start)
            return bytes(file.read(stop - start))


@contextlib.contextmanager
def _store(path: str) -> Iterator[_Paths | _Fsspec | _TensorFlowFiles]:
    store = _remote("/".join(path.split("/", 3)[:3]), os.getpid()) if _storage.is_uri(path) else _Paths()
    try:
        yield store
    except (FileNotFoundError, NotADirectoryError):
        raise
    except Exception as error:  # each store has error classes of its own
        if type(error).__name__ == "NotFoundError":
            raise FileNotFoundError(path) from error
        kind = PermissionError if isinstance(error, PermissionError) else OSError
        raise kind(f"Storage failed to read {path}: {error!r}. Check the connection and the access rights.") from error


@functools.cache
def _remote(server: str, process: int) -> _Fsspec | _TensorFlowFiles:
    """One for each process, as connections do not survive a fork."""
    with swallowed(ImportError, ValueError):
        return _Fsspec(_storage.filesystem(f"{server}/")[0])
    with swallowed(OSError):
        _storage.exists(server)  # names the missing driver, unless TensorFlow can stand in
    return _TensorFlowFiles()
