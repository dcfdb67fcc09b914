"""The operations of `files` on URIs, through fsspec."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import IO, Any, TypeVar, cast

from tfx_k8s_trainer._debug import swallowed
from tfx_k8s_trainer._storage.connections import connected
from tfx_k8s_trainer._storage.locations import Entry, join, server_of
from tfx_k8s_trainer._storage.watching import allow, note_answer

_Result = TypeVar("_Result")
_UNKNOWN_SIZE_SECONDS = 60.0  # for a download or a listing, which fsspec makes in one step


def open_file(uri: str, mode: str) -> IO[bytes]:
    with connected(uri) as store:
        opening = functools.partial(store.open, uri, mode)
        return cast("IO[bytes]", opening() if mode == "rb" else _with_parent(store, uri, opening))


def read(uri: str) -> bytes:
    with connected(uri) as store:
        allow(_UNKNOWN_SIZE_SECONDS)
        return bytes(store.cat_file(uri))


def read_range(uri: str, start: int, stop: int) -> bytes:
    with connected(uri) as store:
        return bytes(store.cat_file(uri, start=start, end=stop))


def write(uri: str, content: bytes) -> None:
    with connected(uri) as store:
        _with_parent(store, uri, lambda: store.pipe_file(uri, content))


def create(uri: str, content: bytes) -> None:
    """Leaves an existing file as it is."""
    if exists(uri):  # not every store knows the mode
        return
    try:
        with connected(uri) as store:
            _with_parent(store, uri, lambda: store.pipe_file(uri, content, mode="create"))
    except OSError:
        if not exists(uri):  # stores differ in how they say that another writer was first
            raise


def copy(source: str, target: str) -> None:
    """Within one server, which then does the work."""
    with connected(source) as store:
        allow(size=size(source))
        _with_parent(store, target, lambda: store.cp_file(source, target))


def size(uri: str) -> int:
    with connected(uri) as store:
        return int(store.size(uri))


def modified(uri: str) -> float:
    with connected(uri) as store:
        return float(store.modified(uri).timestamp())


def exists(uri: str) -> bool:
    with connected(uri) as store:
        return bool(store.exists(uri))


def entry(uri: str) -> Entry:
    with connected(uri) as store:
        return _described(store, uri, store.info(uri))


def entries(folder: str) -> list[Entry]:
    with connected(folder) as store:
        allow(_UNKNOWN_SIZE_SECONDS)
        below = {info["name"].strip("/"): info for info in store.ls(folder, detail=True)}
        below.pop(store._strip_protocol(folder).strip("/"), None)  # listed where an empty object marks the folder
        return [_described(store, join(folder, name.rpartition("/")[2]), info) for name, info in below.items()]


def glob(pattern: str) -> list[str]:
    with connected(pattern) as store:
        allow(_UNKNOWN_SIZE_SECONDS)
        found = store.glob(pattern, detail=True)
    return [_as_uri(pattern, path, store) for path, info in found.items() if _is_file(path, info)]


def names(folder: str) -> set[str]:
    try:
        with connected(folder) as store:
            allow(_UNKNOWN_SIZE_SECONDS)
            prefix = join(store._strip_protocol(folder), "")
            paths = store.ls(folder, detail=False)
    except FileNotFoundError:
        return set()
    return {path[len(prefix) :].rstrip("/") for path in paths if path.startswith(prefix)} - {""}


def sizes(folder: str) -> dict[str, int]:
    with connected(folder) as store:
        allow(_UNKNOWN_SIZE_SECONDS)
        found = store.find(folder, detail=True)
        prefix = join(store._strip_protocol(folder), "")
    files = {path: info for path, info in found.items() if _is_file(path, info) and path.startswith(prefix)}
    return {path[len(prefix) :]: int(info["size"]) for path, info in files.items()}


def remove_file(uri: str) -> None:
    with connected(uri) as store:
        store.rm_file(uri)


def remove(folder: str) -> None:
    for name in sorted(sizes(folder)):
        with swallowed(FileNotFoundError):
            remove_file(join(folder, name))
        note_answer()
    with swallowed(OSError), connected(folder) as store:
        if not getattr(store, "async_impl", True):  # as on HDFS, whose folders outlast their files
            for path in sorted({store._strip_protocol(folder), *store.find(folder, withdirs=True)}, reverse=True):
                store.rmdir(path)


def _described(store: Any, uri: str, info: dict[str, Any]) -> Entry:
    if info.get("islink") and info["type"] == "other":  # a listing does not follow links
        info = store.info(uri)
    tag = info.get("generation") or info.get("ETag") or info.get("etag") or ""
    changed = info.get("mtime") or info.get("created") or ""
    return Entry(uri, info["type"] == "directory", int(info.get("size") or 0), str(tag), str(changed))


def _as_uri(like: str, path: str, store: Any) -> str:
    """A store's listing leaves out the scheme, and the host if there is one."""
    server = server_of(like)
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
