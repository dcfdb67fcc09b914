"""Serves URIs through TensorFlow where fsspec lacks the scheme, as gs:// in TensorFlow's and TFX's own images.

To the storage layer it looks like fsspec.
"""

from __future__ import annotations

import os
import posixpath
import random
import time
from typing import Any

from tfx_k8s_trainer._storage.threads import for_each
from tfx_k8s_trainer._storage.watching import note_answer

_BIDS = ".bids"
_BACK_OFF_SECONDS = 0.1
_LONGEST_BACK_OFF_SECONDS = 5.0
_DEAD_BID_SECONDS = 60.0  # its maker was killed
_LATE_BID_SECONDS = _DEAD_BID_SECONDS / 3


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

    def cat_file(self, uri: str, start: int = 0, end: int | None = None) -> bytes:
        with self.open(uri, "rb") if end is None else self._gfile.GFile(uri, "rb") as file:
            if start:
                file.seek(start)
            return bytes(file.read(-1 if end is None else end - start))

    def pipe_file(self, uri: str, content: bytes, mode: str = "overwrite") -> None:
        if mode == "create":
            self._create(uri, content)
            return
        with self.open(uri, "wb") as file:
            file.write(content)

    def _create(self, uri: str, content: bytes) -> None:
        """TensorFlow has no conditional write. But a listing shows every finished write, and that makes a lock.

        Each creator writes a bid, and then lists the bids. Of any two, the later one to list sees the other's. So
        only a creator that sees no rival writes the file; the others withdraw, and try again after a random time.
        """
        folder, _, name = uri.rpartition("/")
        bids = posixpath.join(folder, _BIDS)
        first_seen: dict[str, float] = {}
        back_off = _BACK_OFF_SECONDS
        while True:
            bid = f"{name}~{os.urandom(8).hex()}"
            bid_at = time.monotonic()
            self.pipe_file(posixpath.join(bids, bid), b"")
            try:
                rivals = [each for each in self._gfile.listdir(bids) if each.startswith(f"{name}~") and each != bid]
                now = time.monotonic()
                ages = [now - first_seen.setdefault(each, now) for each in rivals]
                is_alone = all(age > _DEAD_BID_SECONDS for age in ages)
                if self.exists(uri):
                    raise FileExistsError(uri)
                note_answer()
                if is_alone and time.monotonic() - bid_at < _LATE_BID_SECONDS:
                    self.pipe_file(uri, content)
                    return
            finally:
                self.rm_file(posixpath.join(bids, bid))
            time.sleep(random.SystemRandom().uniform(0, back_off))  # ranks may all have the same seed
            back_off = min(2 * back_off, _LONGEST_BACK_OFF_SECONDS)

    def cp_file(self, source: str, target: str) -> None:
        self._gfile.makedirs(target.rpartition("/")[0])
        self._gfile.copy(source, target, overwrite=True)

    def size(self, uri: str) -> int:
        return int(self._gfile.stat(uri).length)

    def modified(self, uri: str) -> Any:
        import datetime as dt

        return dt.datetime.fromtimestamp(self._gfile.stat(uri).mtime_nsec / 1e9, dt.timezone.utc)

    def info(self, uri: str) -> dict[str, Any]:
        if self._gfile.isdir(uri):
            return {"name": uri, "type": "directory"}
        found = self._gfile.stat(uri)
        return {"name": uri, "type": "file", "size": found.length, "mtime": str(found.mtime_nsec)}

    def glob(self, pattern: str, detail: bool) -> dict[str, dict[str, str]]:
        return {uri: {"type": "directory" if self._gfile.isdir(uri) else "file"} for uri in self._gfile.glob(pattern)}

    def ls(self, uri: str, detail: bool) -> list[Any]:
        names = (name.strip("/") for name in self._gfile.listdir(uri))
        found = [posixpath.join(uri, name) for name in names if name != _BIDS]
        return for_each(self.info, found) if detail else found

    def find(self, uri: str, detail: bool) -> dict[str, dict[str, Any]]:
        folders = ((base, names) for base, _, names in self._gfile.walk(uri) if not base.rstrip("/").endswith(_BIDS))
        files = [posixpath.join(base, name) for base, names in folders for name in names]
        return {file: {"type": "file", "size": size} for file, size in zip(files, for_each(self.size, files))}
