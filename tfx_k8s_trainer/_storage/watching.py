"""Bounds the wait for storage that does not answer, as a hung mount does not.

A thread that waits for such a mount cannot be interrupted, and Python runs no signal handler in it. So within
`watched`, each call on storage runs in a thread of its own, and the caller gives it up after a time of silence. The
driver, the agent and the coordinator work that way. Ranks do not: they call storage directly, and can be killed.
"""

from __future__ import annotations

import contextlib
import contextvars
import errno
import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])

SILENCE_SECONDS = 15.0
BRIEF_SECONDS = 2.0  # for a caller that has a timeout to keep, or workers to remove
_PROBE_SECONDS = 0.25  # for a call on storage that is already known to be silent
_PROBES_PER_SILENCE = 20  # each may leave a thread behind, so they get rarer as the silence grows
_SLOWEST_BYTES_A_SECOND = 1 << 20
_LARGEST_PART_BYTES = 64 << 20


class _Abandoned(BaseException):
    """Ends a call that has been given up, so that it writes nothing when the storage comes back."""


class _Silence:
    """Shared by all calls of one watch, so that a series of them waits only once."""

    def __init__(self) -> None:
        self.since: float | None = None
        self.probed_at = 0.0


class _SilenceLimit(NamedTuple):
    silence: _Silence
    limit: float


_watch: contextvars.ContextVar[_SilenceLimit | None] = contextvars.ContextVar("storage watch", default=None)
_call: contextvars.ContextVar[_StorageCall | None] = contextvars.ContextVar("storage call", default=None)


@contextlib.contextmanager
def watched(seconds: float | None = None) -> Iterator[None]:
    """In this block and thread, a call on storage raises TimeoutError once it has had no answer for so long."""
    outer = _watch.get()
    token = _watch.set(_SilenceLimit(outer.silence if outer else _Silence(), seconds or SILENCE_SECONDS))
    try:
        yield
    finally:
        _watch.reset(token)


def bounded(function: _Function) -> _Function:
    """Makes the function one call on storage. It may take any time, as long as the calls within it get answers."""

    @functools.wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        watch = _watch.get()
        if watch is None:
            return function(*arguments, **named)
        if _call.get() is None:
            return _StorageCall(watch).make(functools.partial(function, *arguments, **named))
        result = function(*arguments, **named)
        note_answer()
        return result

    return cast(_Function, call)


def note_answer() -> None:
    """For long calls, between their steps. A call that has been given up ends here."""
    if call := _call.get():
        call.note_answer()


def allow(seconds: float = 0, size: int = 0) -> None:
    """Allows for a step that is long by its nature, such as the upload of `size` bytes in one request."""
    if call := _call.get():
        call.allow(seconds + size / _SLOWEST_BYTES_A_SECOND)


class _StorageCall:
    def __init__(self, watch: _SilenceLimit) -> None:
        self._silence = watch.silence
        self._limit = watch.limit
        self._heard_at = self._silence.since or time.monotonic()
        self._deadline = max(self._heard_at + watch.limit, time.monotonic() + _PROBE_SECONDS)
        self._is_abandoned = False
        self._done = threading.Event()
        self._result: Any = None
        self._error: BaseException | None = None

    def make(self, action: Callable[[], Any], even_if_silent: bool = False) -> Any:
        now = time.monotonic()
        silent_for = now - self._heard_at
        if silent_for >= self._limit and not even_if_silent:
            if now - self._silence.probed_at < silent_for / _PROBES_PER_SILENCE:
                raise self._timeout()
            self._silence.probed_at = now
        context = contextvars.copy_context()
        threading.Thread(target=context.run, args=(self._run, action), name="tfx-k8s-trainer", daemon=True).start()
        try:
            while not self._done.wait(self._deadline - time.monotonic()):
                if time.monotonic() >= self._deadline:
                    self._silence.since = self._heard_at
                    raise self._timeout()
        finally:
            self._is_abandoned = not self._done.is_set()
        if self._error:
            raise self._error
        return self._result

    def note_answer(self) -> None:
        self._silence.since = None
        if self._is_abandoned:
            raise _Abandoned
        self._heard_at = time.monotonic()
        self._deadline = max(self._deadline, self._heard_at + self._limit)

    def allow(self, seconds: float) -> None:
        if self._silence.since is None and self._limit > BRIEF_SECONDS:
            self._deadline = max(self._deadline, time.monotonic() + self._limit + seconds)

    def _run(self, action: Callable[[], Any]) -> None:
        _call.set(self)
        try:
            self._result = action()
        except BaseException as error:
            self._error = error
        self._silence.since = None
        self._done.set()

    def _timeout(self) -> TimeoutError:
        return TimeoutError(errno.ETIMEDOUT, "the storage does not answer")


def bounded_file(file: IO[bytes]) -> IO[bytes]:
    return cast("IO[bytes]", _BoundedFile(file)) if _watch.get() else file


class _BoundedFile:
    """A file each of whose methods is a bounded call."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._written = 0

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._file, name)
        return bounded(found) if callable(found) else found

    def __enter__(self) -> _BoundedFile:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @bounded
    def write(self, data: bytes) -> int:
        self._written += len(data)
        allow(size=min(self._written, _LARGEST_PART_BYTES))  # a store gathers what is written, and sends it in parts
        return self._file.write(data)

    def close(self) -> None:
        """Always tried: otherwise the file would be closed when it is collected, by a thread that must not wait."""
        watch = _watch.get()
        if watch and not _call.get():
            _StorageCall(watch).make(self._close, even_if_silent=True)
        else:
            self._close()

    def _close(self) -> None:
        allow(size=self._written)  # a mounted bucket uploads the file now
        self._file.close()
