"""The operations of `files` on paths, with the standard library alone."""

from __future__ import annotations

import functools
import glob as patterns
import os
import stat
from collections.abc import Iterator
from typing import IO

from tfx_k8s_trainer._debug import swallowed
from tfx_k8s_trainer._storage import mounts
from tfx_k8s_trainer._storage.locations import Entry, join
from tfx_k8s_trainer._storage.watching import allow, note_answer

_CHUNK_BYTES = 1 << 20
_PATTERN_SECONDS = 60.0  # the standard library lists and matches in one step


def open_file(path: str, mode: str, permissions: int = 0o666) -> IO[bytes]:
    if mode == "rb":
        file = open(path, mode)  # noqa: SIM115
        mounts.refresh_size(file.fileno())
        return file
    opener = functools.partial(os.open, mode=permissions & ~stat.S_IWOTH)
    try:
        return open(path, mode, opener=opener)
    except FileNotFoundError:
        make_folder(os.path.dirname(path))
        return open(path, mode, opener=opener)


def read(path: str) -> bytes:
    chunks = []
    with open_file(path, "rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            chunks.append(chunk)
            note_answer()
    return b"".join(chunks)


def read_range(path: str, start: int, stop: int) -> bytes:
    with open(path, "rb") as file:
        file.seek(start)
        return file.read(stop - start)


def write(path: str, content: bytes, mode: int, group_reads: bool) -> None:
    draft = _write_draft(path, content, mode, group_reads)
    try:
        note_answer()
        os.replace(draft, path)
    except BaseException:
        _discard(draft)
        raise


def create(path: str, content: bytes, mode: int) -> None:
    """Raises FileExistsError. Where there are hard links, the file appears whole even if its writer is killed."""
    draft = _write_draft(path, content, mode)
    try:
        note_answer()
        os.link(draft, path)
    except FileExistsError:
        raise
    except OSError:
        with open_file(path, "xb", mode) as file:
            file.write(content)
    finally:
        _discard(draft)


def _write_draft(path: str, content: bytes, mode: int, group_reads: bool = False) -> str:
    draft = f"{path}.{os.urandom(8).hex()}.tmp"  # pods have the same process ids
    try:
        with open_file(draft, "wb", mode) as file:
            if group_reads:
                with swallowed(OSError):  # mounted buckets and SMB shares have no modes
                    os.fchmod(file.fileno(), stat.S_IMODE(os.fstat(file.fileno()).st_mode) | stat.S_IRGRP)
            file.write(content)
    except BaseException:
        _discard(draft)
        raise
    return draft


def _discard(draft: str) -> None:
    with swallowed(OSError):
        os.remove(draft)


def size(path: str) -> int:
    return mounts.true_size(path)


def modified(path: str) -> float:
    return os.path.getmtime(path)


def exists(path: str) -> bool:
    try:
        os.stat(path)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return False
    return True


def entry(path: str) -> Entry:
    found = os.stat(path)
    return Entry(path, stat.S_ISDIR(found.st_mode), found.st_size, "", str(found.st_mtime_ns))


def entries(folder: str) -> list[Entry]:
    found = []
    for name in os.listdir(folder or "."):
        with swallowed(FileNotFoundError, NotADirectoryError):  # a link that leads nowhere
            found.append(entry(os.path.join(folder, name)))
        note_answer()
    return found


def glob(pattern: str) -> list[str]:
    if os.path.isfile(pattern):
        return [pattern]
    folder, _, name = pattern.rpartition("/")
    if os.path.isdir(folder):  # a real folder's name is text, even with brackets in it
        pattern = join(patterns.escape(folder), name)
    allow(_PATTERN_SECONDS)
    found = []
    for path in patterns.iglob(pattern):
        if os.path.isfile(path):
            found.append(path)
        note_answer()
    return found


def names(folder: str) -> list[str]:
    return os.listdir(folder)


def sizes(folder: str) -> dict[str, int]:
    listed = {}
    for each in walk(folder):
        if not each.is_dir(follow_symlinks=False):
            with swallowed(FileNotFoundError):  # another writer's draft
                length = each.stat(follow_symlinks=False).st_size if each.is_symlink() else size(each.path)
                listed[os.path.relpath(each.path, folder)] = length
    return listed


def walk(folder: str, *, skip_forbidden: bool = False) -> Iterator[os.DirEntry[str]]:
    """All that is below a local folder, parents first. Links are not followed. Use it within a bounded call."""
    try:
        found = _scan(folder)
    except FileNotFoundError:
        return
    except PermissionError:
        if skip_forbidden:
            return
        raise
    for each in found:
        note_answer()
        yield each
        if each.is_dir(follow_symlinks=False):
            yield from walk(each.path, skip_forbidden=skip_forbidden)


def _scan(folder: str) -> list[os.DirEntry[str]]:
    found = []
    with os.scandir(folder) as listing:
        for each in listing:
            found.append(each)
            note_answer()
    return found


def refresh(folder: str) -> None:
    try:
        os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
    except OSError:
        return  # the call that follows will say what is wrong


def make_folder(path: str, mode: int = 0o777) -> None:
    """os.makedirs would give the parents a mode of its own."""
    path = os.path.abspath(path)
    if os.path.isdir(path):
        return
    make_folder(os.path.dirname(path), mode)
    try:
        os.mkdir(path, mode & ~stat.S_IWOTH)
    except FileExistsError:
        if not stat.S_ISDIR(os.stat(path).st_mode):
            raise NotADirectoryError(f"{path} is not a folder") from None


def remove_file(path: str) -> None:
    os.remove(path)


def remove(folder: str) -> None:
    if os.path.islink(folder) or not os.path.isdir(folder):
        return
    with swallowed(OSError):
        for each in _scan(folder):
            with swallowed(OSError):
                if each.is_dir(follow_symlinks=False):
                    remove(each.path)
                else:
                    os.remove(each.path)
            note_answer()
        os.rmdir(folder)
