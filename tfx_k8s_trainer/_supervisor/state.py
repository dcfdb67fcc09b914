"""What is known about one attempt. `observe` is pure."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping

from tfx_k8s_trainer._events import Event, Queued, Refused, Withdrawn, WorkerStatus
from tfx_k8s_trainer._pod.snapshot import Snapshot


@dataclasses.dataclass(frozen=True)
class Worker:
    status: WorkerStatus
    since: float  # in this phase
    troubled_since: Mapping[str, float] = dataclasses.field(default_factory=dict)  # by cure: one for each kind


@dataclasses.dataclass(frozen=True)
class Attempt:
    launch: str
    number: int
    size: int
    started: float
    workers: Mapping[int, Worker] = dataclasses.field(default_factory=dict)
    snapshot: Snapshot | None = None
    heard_at: float = -math.inf
    queued_since: float | None = None
    queued_before: float = 0.0
    queue_reason: str = ""
    suspended_at: float = math.inf  # when the queue took back workers that it had admitted
    refusal: Refused | None = None
    refused_at: float = math.inf
    withdrawn: bool = False

    def queued_seconds(self, now: float) -> float:
        return self.queued_before + (0 if self.queued_since is None else now - self.queued_since)

    def active_seconds(self, now: float) -> float:
        return now - self.started - self.queued_seconds(now)

    @property
    def trained(self) -> bool:
        return self.snapshot is not None and self.snapshot.trained


def observe(attempt: Attempt, event: Event, now: float) -> Attempt:
    if isinstance(event, WorkerStatus):
        return _with_worker(attempt, event, now)
    if isinstance(event, Snapshot):
        is_ours = (event.launch, event.attempt) == (attempt.launch, attempt.number)
        if is_ours and (attempt.snapshot is None or event.sequence > attempt.snapshot.sequence):
            return dataclasses.replace(attempt, snapshot=event, heard_at=now)
    elif isinstance(event, Queued):
        attempt = dataclasses.replace(attempt, queue_reason=event.reason)
        if event.waiting and attempt.queued_since is None:
            suspended_at = min(attempt.suspended_at, now if attempt.workers else math.inf)
            return dataclasses.replace(attempt, queued_since=now, suspended_at=suspended_at, refusal=None)
        if not event.waiting:
            return dataclasses.replace(attempt, queued_since=None, queued_before=attempt.queued_seconds(now))
    elif isinstance(event, Refused):
        return dataclasses.replace(attempt, refusal=event, refused_at=attempt.refused_at if attempt.refusal else now)
    elif isinstance(event, Withdrawn):
        return dataclasses.replace(attempt, withdrawn=True)
    return attempt


def _with_worker(attempt: Attempt, status: WorkerStatus, now: float) -> Attempt:
    known = attempt.workers.get(status.index) or Worker(status, now)
    # The first way in which a worker ended is the true one: an evicted pod also exits, and a dead one is deleted.
    if known.status.phase == "exited" and status.phase != "exited":
        status = known.status
    elif known.status.phase == "lost":
        status = dataclasses.replace(known.status, unreachable=status.unreachable)
    worker = Worker(
        status,
        since=known.since if status.phase == known.status.phase else now,
        troubled_since={**({status.cure: now} if status.trouble else {}), **known.troubled_since},
    )
    # While new workers still appear, an earlier refusal has not stopped the group.
    refused_at = now if attempt.refusal and status.index not in attempt.workers else attempt.refused_at
    return dataclasses.replace(attempt, workers={**attempt.workers, status.index: worker}, refused_at=refused_at)
