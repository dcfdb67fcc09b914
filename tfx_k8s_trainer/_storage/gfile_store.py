"""Serves URIs through TensorFlow where fsspec lacks the scheme. To the storage layer it looks like fsspec."""

from __future__ import annotations

import posixpath
from typing import Any


class GFileStore:
    """The part of fsspec's interface that the storage layer uses, over tf.io.gfile."""

    def __init__(self, gfile: Any) -> None:
        self._gfile = gfile
        self.exists = gfile.exists
        self.rm_file = gfile.remove

    def _strip_protocol(self, uri: str) -> str:
        return uri

    def makedirs(self, uri: str, exist_ok: bool) -> None:
        self._gfile.makedirs(uri)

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

    def pipe_file(self, uri: str, content: bytes, mode: str = "overwrite") -> None:
        with self.open(uri, "wb") as file:
            file.write(content)

    def cp_file(self, source: str, target: str) -> None:
        self._gfile.makedirs(target.rpartition("/")[0])
        self._gfile.copy(source, target, overwrite=True)

    def size(self, uri: str) -> int:
        return int(self._gfile.stat(uri).length)

    def modified(self, uri: str) -> Any:
        import datetime as dt

        return dt.datetime.fromtimestamp(self._gfile.stat(uri).mtime_nsec / 1e9, dt.timezone.utc)

    def glob(self, pattern: str, detail: bool) -> dict[str, dict[str, str]]:
        return {uri: {"type": "directory" if self._gfile.isdir(uri) else "file"} for uri in self._gfile.glob(pattern)}

    def ls(self, uri: str, detail: bool) -> list[str]:
        return [posixpath.join(uri, name) for name in self._gfile.listdir(uri)]

    def find(self, uri: str, detail: bool) -> dict[str, dict[str, Any]]:
        files = (posixpath.join(base, name) for base, _, names in self._gfile.walk(uri) for name in names)
        return {file: {"type": "file", "size": self.size(file)} for file in files}
