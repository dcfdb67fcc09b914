"""The whole group's state at one moment. Each snapshot replaces all earlier ones, so losing some loses nothing."""

from __future__ import annotations

import json
from typing import Literal, NamedTuple

from tfx_k8s_trainer._pod.failure import Failure

Phase = Literal["gathering", "training", "closing", "ended"]
Outcome = Literal["succeeded", "failed", "preempted", "fenced"]


class Snapshot(NamedTuple):
    launch: str
    attempt: int
    sequence: int
    phase: Phase
    outcome: Outcome | None = None
    trained: bool = False  # the workers got past the first barrier
    absent: tuple[int, ...] = ()  # the first few workers that have not joined
    unfinished: tuple[int, ...] = ()  # at the end: workers whose ranks may still live
    signalled: int | None = None  # the first worker that got SIGTERM
    failures: tuple[Failure, ...] = ()  # the cause first
    warnings: tuple[str, ...] = ()
    step: int | None = None
    metrics: tuple[tuple[str, float], ...] = ()

    def encode(self) -> str:
        return json.dumps(self._asdict(), separators=(",", ":"))


def decode(text: str | bytes) -> Snapshot | None:
    """None for a line that log rotation has cut short."""
    try:
        fields = {name: tuple(value) if isinstance(value, list) else value for name, value in json.loads(text).items()}
        fields["failures"] = tuple(Failure(*failure) for failure in fields["failures"])
        fields["metrics"] = tuple((name, value) for name, value in fields["metrics"])
        return Snapshot(**fields)  # type: ignore[arg-type]
    except (ValueError, TypeError, KeyError, AttributeError):
        return None
