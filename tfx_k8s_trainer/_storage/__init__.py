"""Reads and writes paths and URIs, such as gs://bucket/root, through one set of functions.

The driver, the command line and the workers all use it. Paths need only the standard library, and URIs go through
fsspec. Failures are OSErrors. What it creates follows the umask, and is never writable by other users.
"""

from tfx_k8s_trainer._storage.connections import reconnect
from tfx_k8s_trainer._storage.copying import copy, copy_missing, link_or_copy
from tfx_k8s_trainer._storage.files import (
    create,
    entries,
    entry,
    exists,
    glob,
    list_files,
    make_folder,
    modified,
    names,
    open_file,
    read,
    read_range,
    refresh,
    remove,
    remove_file,
    sha256,
    size,
    sizes,
    write,
)
from tfx_k8s_trainer._storage.locations import Entry, absolute, is_uri, join
from tfx_k8s_trainer._storage.mounts import PinnedMount, Shortcuts, is_fuse, mount_point, while_mounted
from tfx_k8s_trainer._storage.paths import walk
from tfx_k8s_trainer._storage.retrying import may_pass, retry
from tfx_k8s_trainer._storage.threads import for_each
from tfx_k8s_trainer._storage.watching import BRIEF_SECONDS, bounded, watched

__all__ = [
    "BRIEF_SECONDS", "Entry", "PinnedMount", "Shortcuts", "absolute", "bounded", "copy", "copy_missing", "create",
    "entries", "entry", "exists", "for_each", "glob", "is_fuse", "is_uri", "join", "link_or_copy", "list_files",
    "make_folder", "may_pass", "modified", "mount_point", "names", "open_file", "read", "read_range", "reconnect",
    "refresh", "remove", "remove_file", "retry", "sha256", "size", "sizes", "walk", "watched", "while_mounted",
    "write",
]  # fmt: skip
