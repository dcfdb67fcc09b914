"""A rank's side of its link to the agent: progress, metrics and preemption."""

from __future__ import annotations

import math
import operator
import os
import threading
import time
from typing import Any, SupportsFloat, SupportsIndex

MAX_METRICS = 100
MAX_NAME_LENGTH = 200
_MAX_UNSENT_POINTS = 256
_AGREEMENT_SECONDS = 10.0


class Session:
    """What `run_fn` has told us, kept until the rank's background thread sends it."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._points: list[tuple[int, dict[str, float]]] = []
        self._metrics: dict[str, float] = {}
        self._step: int | None = None
        self._first: tuple[int, float] | None = None
        self._seconds_per_step: float | None = None
        self._reports = 0
        self._stop_at: float = math.inf
        self._agreeing = False
        self.polls = 0
        self.progressed = False

    def report(self, step: int | None, metrics: dict[str, float]) -> None:
        with self._changed:
            if len(self._metrics.keys() | metrics.keys()) > MAX_METRICS:
                raise ValueError(f"worker.report takes at most {MAX_METRICS} metric names in a run. Report fewer.")
            self._metrics.update(metrics)
            self._reports += 1
            self.progressed = True
            if step is not None:
                self._time(step)
            if len(self._points) >= _MAX_UNSENT_POINTS:
                del self._points[1::2]
            self._points.append((self._reports if self._step is None else self._step, metrics))

    def _time(self, step: int) -> None:
        now = time.monotonic()
        self._step = step
        if self._first is None or step < self._first[0]:
            self._first = (step, now)
        elif step > self._first[0]:
            self._seconds_per_step = (now - self._first[1]) / (step - self._first[0])

    def take_progress(self) -> dict[str, Any] | None:
        """What happened since the last call, if anything did."""
        with self._changed:
            if not self.progressed:
                return None
            points, self._points, self.progressed = self._points, [], False
            return {
                "step": self._step,
                "seconds_per_step": self._seconds_per_step,
                "metrics": dict(self._metrics),
                "points": points,
            }

    def preempted(self) -> bool:
        with self._changed:
            if not self._changed.wait_for(lambda: not self._agreeing, _AGREEMENT_SECONDS):
                self.stop_at(0)
            self.polls += 1
            return self.polls >= self._stop_at

    def hold(self) -> int:
        """Holds back further answers of `preempted` until the group agrees; returns how many were given."""
        with self._changed:
            self._agreeing = self._stop_at == math.inf
            return self.polls

    def stop_at(self, poll: int) -> None:
        with self._changed:
            self._stop_at, self._agreeing = poll, False
            self._changed.notify_all()


_active: Session | None = None


def activate(session: Session | None) -> None:
    global _active  # noqa: PLW0603
    _active = session


# A forked DataLoader worker has no thread to send for it, and may have inherited a held lock.
os.register_at_fork(after_in_child=lambda: activate(None))


def report(step: SupportsIndex | None = None, **metrics: SupportsFloat) -> None:
    """Records progress. Metrics are numbers or scalar tensors; the last value of each becomes a Model property."""
    numbers = {name: _number(name, value) for name, value in metrics.items()}
    try:
        whole_step = None if step is None else operator.index(step)
    except TypeError:
        raise TypeError(f"worker.report needs a whole number as step, not a {type(step).__name__}.") from None
    if _active is not None:
        _active.report(whole_step, numbers)


def preempted() -> bool:
    """Whether to checkpoint and return now.

    Call it once a step on every rank: it turns true at the same call on all of them.
    """
    return _active is not None and _active.preempted()


def note_progress() -> None:
    """Tells the stall detector that this rank is alive, without reporting a step."""
    if _active is not None:
        _active.progressed = True


def _number(name: str, value: Any) -> float:
    if len(name) > MAX_NAME_LENGTH:
        raise ValueError(f"The metric name {name[:40]!r}... is longer than {MAX_NAME_LENGTH} characters. Shorten it.")
    try:
        # item() spares PyTorch's warning about tensors that require a gradient.
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(
            f"worker.report needs one number for {name!r}, not a {type(value).__name__}. Reduce it to a scalar first."
        ) from None
