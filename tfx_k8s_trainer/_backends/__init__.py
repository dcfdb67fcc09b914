"""A backend starts a plan, emits events and stops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from tfx_k8s_trainer._events import Event

Emit = Callable[[Event], None]


class Launch(Protocol):
    """One set of workers."""

    name: str
    grace_seconds: float

    def start(self, pause: float) -> None:
        """Starts the workers after `pause` seconds."""

    def carry_over(self, emit: Emit) -> bool:
        """After a preemption: whether these workers will come back by themselves, as a suspended Job's do."""

    def stop(self, finished: set[int], restarting: bool) -> bool:
        """Removes everything; `finished` workers have no rank left. Returns whether somebody else had already.

        When restarting, it returns only once no rank of this launch can still be training.
        """


class Backend(Protocol):
    def prepare(self, warn: Callable[[str], None]) -> tuple[str, str]:
        """Checks what can be checked without creating anything. Returns the namespace and the image."""

    def evict_earlier_run(self) -> None:
        """Ends any workers that an earlier execution of the same step has left."""

    def new_launch(self, name: str, emit: Emit) -> Launch: ...

    def close(self) -> None: ...
