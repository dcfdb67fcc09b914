"""All access to the pipeline root, whether it is a path or a URI such as gs://bucket/root.

URIs go through fsspec, or through TensorFlow where fsspec lacks the scheme. Failures are OSErrors.
"""

from __future__ import annotations

import contextlib
import functools
import glob as local_glob
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from typing import IO, Any, cast

from tfx_k8s_trainer._errors import ConfigError

_FSSPEC_PACKAGES = {"gs": "gcsfs", "s3": "s3fs", "az": "adlfs", "abfs": "adlfs"}


def is_uri(path: str) -> bool:
    return "://" in path


def join(path: str, *names: str) -> str:
    return "/".join([path.rstrip("/"), *names])


def absolute(path: str) -> str:
    return path.rstrip("/") if is_uri(path) else os.path.abspath(path)


def open_file(path: str, mode: str = "rb") -> IO[bytes]:
    """Opens a binary file with mode "rb" or "wb". Writing makes the missing folders."""
    if is_uri(path):
        with _remote(path) as store:
            return cast("IO[bytes]", store.open(path, mode))
    if mode != "rb":
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    return open(path, mode)


def read(path: str) -> bytes:
    if is_uri(path):
        with _remote(path) as store:
            return bytes(store.cat_file(path))
    with open(path, "rb") as file:
        return file.read()


def write(path: str, content: bytes) -> None:
    """Replaces the file in one step, so that a reader never sees half of it."""
    if is_uri(path):
        with _remote(path) as store:
            store.pipe_file(path, content)
        return
    draft = f"{path}.{os.getpid()}-{threading.get_ident()}.tmp"
    with open_file(draft, "wb") as file:
        file.write(content)
    _set_mode(draft, 0o644)  # the executor and the workers may be different users
    os.replace(draft, path)


def size(path: str) -> int:
    if is_uri(path):
        with _remote(path) as store:
            return int(store.size(path))
    return os.path.getsize(path)


def exists(path: str) -> bool:
    if is_uri(path):
        with _remote(path) as store:
            return bool(store.exists(path))
    return os.path.exists(path)


def glob(pattern: str) -> list[str]:
    """The files that match, sorted. Folders are left out."""
    folder, _, name = pattern.rpartition("/")
    if is_uri(pattern):
        with _remote(pattern) as store:
            found = store.glob(pattern, detail=True)
        return sorted(_as_uri(pattern, path) for path, info in found.items() if _is_file(path, info))
    if os.path.isfile(pattern):
        return [pattern]
    if os.path.isdir(folder):  # a real folder's name is text, even with brackets in it
        pattern = join(local_glob.escape(folder), name)
    return sorted(path for path in local_glob.glob(pattern) if os.path.isfile(path))


def list_files(folder: str) -> list[str]:
    """Every file below the folder, relative to it and sorted; none if it does not exist."""
    if is_uri(folder):
        with _remote(folder) as store:
            found = store.find(folder, detail=True)
        prefix = join(folder, "")
        uris = (_as_uri(folder, path) for path, info in found.items() if _is_file(path, info))
        return sorted(uri[len(prefix) :] for uri in uris if uri.startswith(prefix))
    walk = os.walk(folder, followlinks=True)
    return sorted(os.path.relpath(os.path.join(base, name), folder) for base, _, names in walk for name in names)


def make_folder(path: str, mode: int = 0o755) -> None:
    """Makes a folder with exactly this mode, unless it exists. Object stores have no folders to make."""
    if is_uri(path) or os.path.isdir(path):
        return
    make_folder(os.path.dirname(os.path.abspath(path)))
    os.makedirs(path, exist_ok=True)
    _set_mode(path, mode)


def _set_mode(path: str, mode: int) -> None:
    with contextlib.suppress(OSError):  # mounted buckets and SMB shares have no modes
        os.chmod(path, mode)


def copy(source: str, target: str) -> None:
    if is_uri(source) and _scheme(source) == _scheme(target):
        with _remote(source) as store:
            store.cp_file(source, target)
        return
    with open_file(source) as reader, open_file(target, "wb") as writer:
        shutil.copyfileobj(reader, writer, 1 << 20)


def move_contents(source: str, target: str) -> None:
    """Moves what is in one folder into another. The source stays whole until the target is."""
    both_local = not is_uri(source) and not is_uri(target)

    def place(name: str) -> None:
        if both_local:
            with contextlib.suppress(OSError):  # another file system, another owner, or no hard links
                return os.link(os.path.realpath(join(source, name)), join(target, name))
        return copy(join(source, name), join(target, name))

    for folder, _, _ in os.walk(source, followlinks=True) if both_local else ():
        os.makedirs(join(target, os.path.relpath(folder, source)), exist_ok=True)
    for_each(place, list_files(source))
    with contextlib.suppress(OSError):
        remove(source)


def remove(folder: str) -> None:
    """Removes a folder, as far as this user may."""
    if not is_uri(folder):
        shutil.rmtree(folder, ignore_errors=True)
        return

    def remove_file(name: str) -> None:
        with contextlib.suppress(FileNotFoundError), _remote(folder) as store:
            store.rm_file(join(folder, name))

    for_each(remove_file, list_files(folder))


def for_each(action: Callable[[str], None], names: list[str]) -> None:
    """Several at a time: an object store takes a round trip for each file."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(16) as threads:
        list(threads.map(action, names))


def _scheme(path: str) -> str:
    return path.partition("://")[0] if is_uri(path) else ""


def _as_uri(like: str, path: str) -> str:
    return path if is_uri(path) else f"{_scheme(like)}://{path}"


def _is_file(path: str, info: dict[str, Any]) -> bool:
    return info["type"] == "file" and not path.endswith("/")  # TensorFlow marks folders with empty objects


@contextlib.contextmanager
def _remote(uri: str) -> Iterator[Any]:
    store = _store(_scheme(uri))
    store.invalidate_cache()  # other machines write here too
    try:
        yield store
    except OSError:
        raise
    except Exception as error:  # each store has error classes of its own
        kind = FileNotFoundError if type(error).__name__ == "NotFoundError" else OSError
        raise kind(f"{uri}: {error}") from error


@functools.cache
def _store(scheme: str) -> Any:
    with contextlib.suppress(ImportError, ValueError):
        import fsspec

        return fsspec.filesystem(scheme, skip_instance_cache=True)
    try:
        import tensorflow as tf
    except ImportError:
        package = _FSSPEC_PACKAGES.get(scheme, f"fsspec and its driver for {scheme}://")
        raise ConfigError(f"{scheme}:// paths need fsspec or TensorFlow. Install {package} in the image.") from None
    return _TensorFlowStore(tf.io.gfile)


def reconnect() -> None:
    """A store keeps the credentials that it first found, or did not find, and cannot be used after a fork."""
    _store.cache_clear()


os.register_at_fork(after_in_child=reconnect)


class _TensorFlowStore:
    """The part of fsspec's interface that this module uses, over tf.io.gfile."""

    def __init__(self, gfile: Any) -> None:
        self._gfile = gfile
        self.exists = gfile.exists
        self.rm_file = gfile.remove

    def invalidate_cache(self) -> None:
        """gfile lists afresh each time."""

    def open(self, uri: str, mode: str) -> Any:
        if mode == "rb":
            self._gfile.stat(uri)  # GFile would report a missing file only at the first read
        else:
            self._gfile.makedirs(uri.rpartition("/")[0])
        return self._gfile.GFile(uri, mode)

    def cat_file(self, uri: str) -> bytes:
        with self.open(uri, "rb") as file:
            return bytes(file.read())

    def pipe_file(self, uri: str, content: bytes) -> None:
        with self.open(uri, "wb") as file:
            file.write(content)

    def cp_file(self, source: str, target: str) -> None:
        self._gfile.makedirs(target.rpartition("/")[0])
        self._gfile.copy(source, target, overwrite=True)

    def size(self, uri: str) -> int:
        return int(self._gfile.stat(uri).length)

    def glob(self, pattern: str, detail: bool) -> dict[str, dict[str, str]]:
        return {uri: {"type": "directory" if self._gfile.isdir(uri) else "file"} for uri in self._gfile.glob(pattern)}

    def find(self, uri: str, detail: bool) -> dict[str, dict[str, str]]:
        return {join(base, name): {"type": "file"} for base, _, names in self._gfile.walk(uri) for name in names}
