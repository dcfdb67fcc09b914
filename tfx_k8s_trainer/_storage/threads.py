"""Makes many calls on storage at once, where each takes a round trip."""

from __future__ import annotations

import collections
import contextvars
import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from tfx_k8s_trainer._storage.watching import bounded, note_answer

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_CALLS_AT_ONCE = 16
_QUICK_SECONDS = 0.005
_BUSY_MACHINE = 4  # work may take this many times its processor time


@bounded
def for_each(function: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """In threads only if the time goes in waiting, as on object stores and mounted buckets. They cost memory."""
    results: list[_Result] = []
    started = time.monotonic()
    worked = time.thread_time()
    for done, item in enumerate(items):
        if time.monotonic() - started > _QUICK_SECONDS * (done + 2) + _BUSY_MACHINE * (time.thread_time() - worked):
            return [*results, *_in_threads(function, items[done:])]
        results.append(function(item))
        note_answer()
    return results


def _in_threads(function: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """Not a ThreadPoolExecutor: Python joins those threads at exit, for ever if their mount hangs."""
    waiting = collections.deque(enumerate(items))
    results: dict[int, _Result] = {}
    errors: dict[int, BaseException] = {}

    def work() -> None:
        while not errors:
            try:
                index, item = waiting.popleft()
            except IndexError:
                return
            try:
                results[index] = function(item)
                note_answer()
            except BaseException as error:
                errors[index] = error

    threads = [
        threading.Thread(target=contextvars.copy_context().run, args=(work,), name="tfx-k8s-trainer", daemon=True)
        for _ in range(min(_CALLS_AT_ONCE, len(items)))
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[min(errors)]
    return [results[index] for index in range(len(items))]
