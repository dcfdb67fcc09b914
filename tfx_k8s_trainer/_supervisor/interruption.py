"""Turns SIGINT and SIGTERM into an exception, so that clean-up runs and TFX records a failed execution."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator


class Interrupted(BaseException):
    """Not an Exception, so that no retry loop swallows it."""


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Off the main thread Python cannot handle signals; there the Job's lease does the clean-up."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    signals = [number for number in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(number) is not None]
    interrupted = False

    def interrupt(number: int, _: object) -> None:
        nonlocal interrupted
        if not interrupted:  # a second signal must not cut the clean-up short, which is bounded
            interrupted = True
            raise Interrupted(signal.Signals(number).name)

    previous = {number: signal.signal(number, interrupt) for number in signals}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
