"""Copies files within and between paths and URIs. A copy is never more open than its source."""

from __future__ import annotations

import os
import shutil
import stat

from tfx_k8s_trainer._debug import swallowed
from tfx_k8s_trainer._storage import files, uris
from tfx_k8s_trainer._storage.connections import as_os_error
from tfx_k8s_trainer._storage.locations import is_uri, join, server_of
from tfx_k8s_trainer._storage.threads import for_each
from tfx_k8s_trainer._storage.watching import bounded

_CHUNK_BYTES = 1 << 20


@bounded
def copy(source: str, target: str) -> None:
    if is_uri(source) and server_of(source) == server_of(target):
        uris.copy(source, target)
        return
    permissions = 0o666 if is_uri(source) else os.stat(source).st_mode & 0o777 | stat.S_IWUSR
    with as_os_error(target), files.open_file(source) as reader, files.open_file(target, "wb", permissions) as writer:
        shutil.copyfileobj(reader, writer, _CHUNK_BYTES)


def copy_missing(source: str, target: str) -> None:
    """Copies the files below `source` that `target` lacks."""
    files.refresh(target)
    missing = sorted(files.sizes(source).keys() - files.sizes(target).keys())
    for_each(lambda name: copy(join(source, name), join(target, name)), missing)


@bounded
def link_or_copy(source: str, target: str) -> None:
    """Makes a hard link where it can, so the file must never change again. Another user's file is copied."""
    if not is_uri(source) and not is_uri(target) and os.lstat(source).st_uid == os.geteuid():
        files.make_folder(os.path.dirname(target))
        with swallowed(OSError):  # another file system, or no hard links
            return os.link(source, target, follow_symlinks=False)
    return copy(source, target)
