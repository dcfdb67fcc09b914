"""Polls a condition until a time-out, for the cluster, the tests and the benchmarks."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def wait_for(condition: Callable[[], T | None], what: str, timeout: float = 60) -> T:
    """Returns the condition's first truthy value, or raises TimeoutError naming `what`."""
    deadline = time.monotonic() + timeout
    pause = 0.05
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {timeout:g} s for {what}.")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.5)  # Most conditions start a kubectl, and the cores are needed elsewhere.
    return value
