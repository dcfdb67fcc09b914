"""Paths and URIs as text, and what a listing says of one. No I/O."""

from __future__ import annotations

import os
from typing import NamedTuple


class Entry(NamedTuple):
    path: str
    is_folder: bool
    size: int
    tag: str  # changes with the content, if the store has such a thing
    modified: str

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


def is_uri(path: str) -> bool:
    return "://" in path


def join(path: str, *names: str) -> str:
    return "/".join([path.rstrip("/"), *names])


def absolute(path: str) -> str:
    path = path.removeprefix("file://")
    return path.rstrip("/") if is_uri(path) else os.path.abspath(path)


def server_of(path: str) -> str:
    """The scheme, with the bucket or the host. Empty for a path."""
    return "/".join(path.split("/", 3)[:3]) if is_uri(path) else ""
