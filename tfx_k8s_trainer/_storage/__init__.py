"""Reads and writes paths and URIs, such as gs://bucket/root, through one set of functions.

The driver, the command line and the workers all use it. URIs go through fsspec, or through TensorFlow where fsspec
lacks the scheme. Failures are OSErrors.
"""

from __future__ import annotations

import contextlib
import functools
import glob as local_glob
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from typing import IO, Any, TypeVar, cast

from tfx_k8s_trainer._debug import passed_over, swallowed
from tfx_k8s_trainer._errors import ConfigError
from tfx_k8s_trainer._storage.gfile_store import GFileStore
from tfx_k8s_trainer._storage.retrying import may_pass as may_pass
from tfx_k8s_trainer._storage.retrying import retry as retry

_Result = TypeVar("_Result")
_FSSPEC_PACKAGES = {"gs": "gcsfs", "s3": "s3fs", "az": "adlfs", "abfs": "adlfs"}


def is_uri(path: str) -> bool:
    return "://" in path


def join(path: str, *names: str) -> str:
    return "/".join([path.rstrip("/"), *names])


def absolute(path: str) -> str:
    path = path.removeprefix("file://")
    return path.rstrip("/") if is_uri(path) else os.path.abspath(path)


def open_file(path: str, mode: str = "rb") -> IO[bytes]:
    """Opens a binary file with mode "rb" or "wb". Writing makes the missing folders."""
    if is_uri(path):
        with _remote(path) as store:
            opening = functools.partial(store.open, path, mode)
            return cast("IO[bytes]", opening() if mode == "rb" else _with_parent(store, path, opening))
    if mode != "rb":
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    return open(path, mode)


def read(path: str) -> bytes:
    if is_uri(path):
        with _remote(path) as store:
            return bytes(store.cat_file(path))
    with open(path, "rb") as file:
        return file.read()


def write(path: str, content: bytes, mode: int = 0o644) -> None:
    """Replaces the file in one step, so that a reader never sees half of it."""
    if is_uri(path):
        with _remote(path) as store:
            _with_parent(store, path, lambda: store.pipe_file(path, content))
        return
    draft = f"{path}.{os.getpid()}-{threading.get_ident()}.tmp"
    try:
        with open_file(draft, "wb") as file:
            set_mode(draft, mode)  # whatever the umask: the driver and the workers may be different users
            file.write(content)
        os.replace(draft, path)
    finally:
        if os.path.exists(draft):
            os.remove(draft)


def create(path: str, content: bytes) -> bool:
    """Writes a new file. Of several callers only one gets True. Without hard links, a reader may find it empty."""
    try:
        if is_uri(path):
            with _remote(path) as store:
                if not store.exists(path):  # not every store knows the mode
                    _with_parent(store, path, lambda: store.pipe_file(path, content, mode="create"))
        elif not _link_into_place(path, content):
            with open(path, "xb") as file:
                file.write(content)
            set_mode(path, 0o644)
    except FileExistsError as error:
        passed_over(error)
    return read(path) == content


def can_race(path: str) -> bool:
    """Whether two callers of `create` at the same moment may both get True. TensorFlow has no conditional write."""
    return is_uri(path) and isinstance(_store(_server(path)), GFileStore)


def _link_into_place(path: str, content: bytes) -> bool:
    """Creates the file atomically, even if the writer is killed. False where there are no hard links."""
    draft = f"{path}.{os.urandom(8).hex()}.tmp"
    write(draft, content)
    try:
        os.link(draft, path)
    except FileExistsError:
        raise
    except OSError:
        return False
    finally:
        os.remove(draft)
    return True


def size(path: str) -> int:
    if is_uri(path):
        with _remote(path) as store:
            return int(store.size(path))
    return os.path.getsize(path)


def modified(path: str) -> float:
    """Seconds since the epoch."""
    if is_uri(path):
        with _remote(path) as store:
            return float(store.modified(path).timestamp())
    return os.path.getmtime(path)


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
        return sorted(_as_uri(pattern, path, store) for path, info in found.items() if _is_file(path, info))
    if os.path.isfile(pattern):
        return [pattern]
    if os.path.isdir(folder):  # a real folder's name is text, even with brackets in it
        pattern = join(local_glob.escape(folder), name)
    return sorted(path for path in local_glob.glob(pattern) if os.path.isfile(path))


def names(folder: str) -> list[str]:
    """What lies directly in the folder, sorted. Unlike `glob` it raises if it cannot list a local folder.

    A missing local folder is an error too. An object store has no folders, so there it is empty.
    """
    if not is_uri(folder):
        return sorted(os.listdir(folder))
    try:
        with _remote(folder) as store:
            prefix = join(store._strip_protocol(folder), "")
            paths = store.ls(folder, detail=False)
    except FileNotFoundError:
        return []
    return sorted({path[len(prefix) :].rstrip("/") for path in paths if path.startswith(prefix)} - {""})


def list_files(folder: str) -> list[str]:
    """Every file below the folder, relative to it and sorted; none if it does not exist."""
    return sorted(sizes(folder))


def sizes(folder: str) -> dict[str, int]:
    """The size of every file below the folder. A link counts as a file. Raises if it cannot list a folder."""
    if not is_uri(folder):
        listed = {}
        for entry in (entry for entry in walk(folder) if not entry.is_dir(follow_symlinks=False)):
            with swallowed(FileNotFoundError):  # another writer's temporary file
                listed[os.path.relpath(entry.path, folder)] = entry.stat(follow_symlinks=False).st_size
        return listed
    with _remote(folder) as store:
        found, prefix = store.find(folder, detail=True), join(store._strip_protocol(folder), "")
    files = {path: info for path, info in found.items() if _is_file(path, info) and path.startswith(prefix)}
    return {path[len(prefix) :]: int(info["size"]) for path, info in files.items()}


def walk(folder: str) -> Iterator[os.DirEntry[str]]:
    """All that is below a local folder, parents first. Links are not followed."""
    try:
        with os.scandir(folder) as listing:
            entries = list(listing)
    except FileNotFoundError:
        return
    for entry in entries:
        yield entry
        if entry.is_dir(follow_symlinks=False):
            yield from walk(entry.path)


def refresh(folder: str) -> None:
    """NFS remembers for up to a minute that a file was missing, unless its folder is opened again."""
    if not is_uri(folder) and os.path.isdir(folder):
        with swallowed(OSError):
            os.close(os.open(folder, os.O_RDONLY))


def make_folder(path: str, mode: int = 0o755) -> None:
    """Makes a folder with exactly this mode, unless it exists. Object stores have no folders to make."""
    if is_uri(path) or os.path.isdir(path):
        return
    make_folder(os.path.dirname(os.path.abspath(path)))
    os.makedirs(path, exist_ok=True)
    set_mode(path, mode)


def set_mode(path: str, mode: int) -> None:
    if not is_uri(path):
        with swallowed(OSError):  # mounted buckets and SMB shares have no modes
            os.chmod(path, mode)


def copy(source: str, target: str) -> None:
    if is_uri(source) and _server(source) == _server(target):
        with _remote(source) as store:
            _with_parent(store, target, lambda: store.cp_file(source, target))
        return
    with _as_os_error(target), open_file(source) as reader, open_file(target, "wb") as writer:
        shutil.copyfileobj(reader, writer, 1 << 20)


def copy_missing(source: str, target: str) -> None:
    """Copies the files below `source` that `target` lacks."""
    refresh(target)
    missing = sorted(sizes(source).keys() - sizes(target).keys())
    for_each(lambda name: copy(join(source, name), join(target, name)), missing)


def link_or_copy(source: str, target: str) -> None:
    """Makes a hard link where it can, so the file must never change again."""
    if not is_uri(source) and not is_uri(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        with swallowed(OSError):  # another file system, another owner, or no hard links
            return os.link(source, target, follow_symlinks=False)
    return copy(source, target)


def remove_file(path: str) -> None:
    try:
        if is_uri(path):
            with _remote(path) as store:
                store.rm_file(path)
        else:
            os.remove(path)
    except FileNotFoundError:
        return


def remove(folder: str) -> None:
    """Removes a folder, as far as this user may."""
    if is_uri(folder):
        for name in list_files(folder):
            remove_file(join(folder, name))
        with swallowed(OSError), _remote(folder) as store:
            if not getattr(store, "async_impl", True):  # as on HDFS, whose folders outlast their files
                for path in sorted({store._strip_protocol(folder), *store.find(folder, withdirs=True)}, reverse=True):
                    store.rmdir(path)
    elif os.path.lexists(folder):
        shutil.rmtree(folder, onerror=lambda _, __, failure: passed_over(failure[1]))


def for_each(action: Callable[[str], None], names: list[str]) -> None:
    """Runs the actions in threads, as an object store takes a round trip for each file."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(16) as threads:
        list(threads.map(action, names))


def filesystem(uri: str) -> tuple[Any, str]:
    """fsspec's file system for a path or a URI, and the path in it. ImportError or ValueError if there is no driver."""
    import fsspec

    store, path = fsspec.url_to_fs(uri)
    return store, path


def _server(path: str) -> str:
    """The scheme, with the bucket or the host."""
    return "/".join(path.split("/", 3)[:3]) if is_uri(path) else ""


def _as_uri(like: str, path: str, store: Any) -> str:
    """A store's listing leaves out the scheme, and the host if there is one."""
    server = _server(like)
    return server + "/" + path.removeprefix(store._strip_protocol(server + "/").rstrip("/")).lstrip("/")


def _is_file(path: str, info: dict[str, Any]) -> bool:
    return info["type"] == "file" and not path.endswith("/")  # TensorFlow marks folders with empty objects


def _with_parent(store: Any, uri: str, action: Callable[[], _Result]) -> _Result:
    """Object stores need no folders, and making one there may cost a right that the user lacks."""
    try:
        return action()
    except FileNotFoundError:
        if getattr(store, "async_impl", False):  # it is the bucket that is missing
            raise
        store.makedirs(uri.rpartition("/")[0], exist_ok=True)
        return action()


@contextlib.contextmanager
def _as_os_error(uri: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ConfigError):
        raise
    except Exception as error:  # each store has error classes of its own
        kind = FileNotFoundError if type(error).__name__ == "NotFoundError" else OSError
        raise kind(f"{uri}: {error}") from error


@contextlib.contextmanager
def _remote(uri: str) -> Iterator[Any]:
    with _as_os_error(uri):
        store = _store(_server(uri))
        store.invalidate_cache()  # other machines write here too
        yield store


@functools.cache
def _store(server: str) -> Any:
    with swallowed(ImportError, ValueError):
        import fsspec

        return fsspec.url_to_fs(server + "/", skip_instance_cache=True)[0]
    scheme = server.partition(":")[0]
    with swallowed(ImportError):
        if scheme == "gs" or "tensorflow" in sys.modules:  # for any other it needs a plug-in, which imports it
            import tensorflow as tf

            if scheme in tf.io.gfile.get_registered_schemes():
                return GFileStore(tf.io.gfile)
    package = _FSSPEC_PACKAGES.get(scheme, f"fsspec and its driver for {scheme}://")
    raise ConfigError(f"{scheme}:// paths need a driver. Install {package} in the image, and where the run is started.")


def reconnect() -> None:
    """Drops the cached stores. Each looks for credentials only once, and cannot be used after a fork."""
    _store.cache_clear()


os.register_at_fork(after_in_child=reconnect)
