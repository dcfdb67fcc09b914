"""A rank's full log in the run folder. The agent writes it; `logs`, the report and publishing read it.

An object cannot be appended to, so under a URI the log is a series of numbered parts.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator

from tfx_k8s_trainer import _storage
from tfx_k8s_trainer._debug import swallowed

_PART_BYTES = 4 << 20
_MAX_UNSAVED_BYTES = 64 << 20
_UPLOAD_SECONDS = 10.0
MAX_LINE = 2000
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")


class LogFile:
    """No error of storage reaches training."""

    def __init__(self, path: str) -> None:
        self._path, self._part, self._buffer = path, 0, bytearray()
        self._uploaded_at, self._unsaved = time.monotonic(), True
        self._file: int | None = None

    def append(self, data: bytes) -> None:
        """Call it now and then with no data as well, for the sake of a pending upload."""
        if not _storage.is_uri(self._path):
            with swallowed(OSError):
                if self._file is None:
                    _storage.refresh(os.path.dirname(os.path.dirname(self._path)))
                    self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
                while data:
                    data = data[os.write(self._file, data) :]
            return
        if data and len(self._buffer) < _MAX_UNSAVED_BYTES:
            self._buffer += data
            self._unsaved = True
        just_filled = len(self._buffer) - len(data) < _PART_BYTES <= len(self._buffer)
        if just_filled or time.monotonic() - self._uploaded_at >= _UPLOAD_SECONDS:
            self._upload()

    def close(self) -> None:
        if _storage.is_uri(self._path):
            self._upload()
        elif self._file is not None:
            with swallowed(OSError):
                os.close(self._file)
            self._file = None  # a later trial appends again

    def _upload(self) -> None:
        if self._unsaved:
            with swallowed(OSError):
                _storage.write(_part_path(self._path, self._part), bytes(self._buffer))
                self._unsaved = False
                if len(self._buffer) >= _PART_BYTES:
                    self._part, self._buffer = self._part + 1, bytearray()
        self._uploaded_at = time.monotonic()


def _part_path(path: str, part: int) -> str:
    return f"{path}.{part}" if part else path


def _parts(path: str) -> Iterator[tuple[str, int]]:
    part = 0
    while _storage.exists(_part_path(path, part)):
        yield _part_path(path, part), _storage.size(_part_path(path, part))
        part += 1


def read(path: str, offset: int = 0) -> Iterator[bytes]:
    """The log in chunks, from a byte offset; a negative one counts from the end. A missing log is empty."""
    parts = list(_parts(path))
    if offset < 0:
        offset = max(0, sum(size for _, size in parts) + offset)
    for part, size in parts:
        if offset < size:
            with _storage.open_file(part) as file:
                file.seek(offset)
                while chunk := file.read(1 << 20):
                    yield chunk
        offset = max(0, offset - size)


def readable(line: bytes) -> str:
    """One line as a terminal would leave it: the last redraw of a progress bar, without control codes."""
    last = line.rstrip(b"\r").rpartition(b"\r")[2]
    text = _ESCAPES.sub("", last[: 4 * MAX_LINE].decode(errors="replace"))
    return text if len(text) <= MAX_LINE else f"{text[:MAX_LINE]} [...]"
