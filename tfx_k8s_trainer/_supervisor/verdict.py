"""Whether an attempt is over, and why. Pure."""

from __future__ import annotations

import dataclasses
import math
from typing import Literal

from tfx_k8s_trainer._pod.failure import Failure
from tfx_k8s_trainer._pod.group import EXIT_SECONDS
from tfx_k8s_trainer._pod.snapshot import Snapshot
from tfx_k8s_trainer._pod.wire import SILENCE_SECONDS
from tfx_k8s_trainer._supervisor.state import Attempt, Worker

TROUBLE_SECONDS = 60.0  # a pull error or a missing Secret may mend itself
_CROWDED_SECONDS = 3.0
_HUB_SECONDS = 3.0  # for the hub to add what it knows of a worker's end
_KUBELET_SECONDS = 15.0  # to say how a worker died: usually one, but guessing would charge the wrong budget
_LAST_SNAPSHOT_SECONDS = 15.0

# "crowded": a quota has no room just now. "hopeless": a restart would end the same way.
Kind = Literal["succeeded", "crashed", "preempted", "crowded", "hopeless", "stopped"]


@dataclasses.dataclass(frozen=True)
class Verdict:
    kind: Kind
    failure: Failure | None = None
    reason: str = ""  # a sentence, when no single worker is to blame


WITHDRAWN = Verdict("stopped", reason="Training was stopped: its Job was deleted.")
REPLACED = Verdict("stopped", reason="Training was stopped: a newer run has taken over its run folder.")


@dataclasses.dataclass(frozen=True)
class Allowance:
    """Seconds that this attempt may spend outside the queue."""

    startup: float
    total: float = math.inf
    grace: float = 30.0  # from SIGTERM to SIGKILL
    stall: float = math.inf


def judge(attempt: Attempt, allowance: Allowance, now: float) -> Verdict | None:
    snapshot = attempt.snapshot
    ended = snapshot if snapshot and snapshot.phase == "ended" else None
    if ended and ended.outcome == "succeeded":
        return Verdict("succeeded")
    if attempt.withdrawn:
        return WITHDRAWN
    if ended:
        return _judge_ending(attempt, ended, now)
    return (
        _judge_workers(attempt, allowance, now)
        or _judge_start(attempt, allowance, now)
        or _judge_time(attempt, allowance, now)
    )


def _judge_ending(attempt: Attempt, snapshot: Snapshot, now: float) -> Verdict | None:
    if snapshot.outcome == "fenced":
        return REPLACED
    if snapshot.outcome == "preempted":
        worker = snapshot.signalled or 0
        return _disruption(attempt, now) or Verdict("preempted", Failure("lost", worker, None, "received SIGTERM"))
    cause = snapshot.failures[0]
    if cause.kind != "lost" and not cause.consequence:
        return _blame(cause)
    explained = _disruption(attempt, now) or _death(attempt)
    if explained or now - attempt.heard_at < (_KUBELET_SECONDS if cause.kind == "lost" else 1):
        return explained
    return _blame(cause)


def _judge_workers(attempt: Attempt, allowance: Allowance, now: float) -> Verdict | None:
    """While the hub has not spoken. It gets the time to, since it knows best and its ranks may be checkpointing."""
    chief = attempt.workers.get(0)
    hub_is_alive = chief is not None and chief.status.phase != "exited" and now - attempt.heard_at < SILENCE_SECONDS
    if attempt.snapshot and attempt.snapshot.outcome == "succeeded" and hub_is_alive:
        return None
    ends = [worker for worker in attempt.workers.values() if worker.status.phase == "lost" or worker.status.failure]
    waited = now - min([attempt.suspended_at, *(worker.since for worker in ends)])
    if disruption := _disruption(attempt, now):
        is_checkpointing = attempt.trained and hub_is_alive and not (chief and chief.status.unreachable)
        return None if is_checkpointing and waited < allowance.grace + _HUB_SECONDS else disruption
    if death := _death(attempt):
        return None if attempt.trained and hub_is_alive and waited < _HUB_SECONDS else death
    if ends and waited >= _KUBELET_SECONDS:
        return Verdict("preempted", min(ends, key=lambda worker: worker.since).status.failure)
    if chief and chief.status.phase == "exited" and now - chief.since >= _LAST_SNAPSHOT_SECONDS:
        return Verdict("preempted", Failure("lost", 0, None, "exited, and the group's result never arrived"))
    return None


def _disruption(attempt: Attempt, now: float) -> Verdict | None:
    if attempt.suspended_at < math.inf:
        return Verdict("preempted", reason="The Job was suspended by its queue.")
    # After an API outage healthy nodes can be marked unreachable. While the hub speaks, it is the judge of that.
    snapshot = attempt.snapshot
    hub_vouches = snapshot and snapshot.trained and not snapshot.outcome and now - attempt.heard_at < SILENCE_SECONDS
    for worker in _in_order_of_ending(attempt):
        status = worker.status
        if status.phase == "lost":
            return Verdict("preempted", Failure("lost", status.index, None, status.reason))
        if status.unreachable and status.phase != "exited" and not hub_vouches:
            return Verdict("preempted", Failure("lost", status.index, None, "is on a node that stopped answering"))
    return None


def _death(attempt: Attempt) -> Verdict | None:
    failures = (worker.status.failure for worker in _in_order_of_ending(attempt))
    return next((_blame(failure) for failure in failures if failure and failure.kind != "lost"), None)


def _in_order_of_ending(attempt: Attempt) -> list[Worker]:
    return sorted(attempt.workers.values(), key=lambda worker: (worker.since, worker.status.index))


def _blame(failure: Failure) -> Verdict:
    kinds: dict[str, Kind] = {"setup": "hopeless", "lost": "preempted"}
    return Verdict(kinds.get(failure.kind, "crashed"), failure)


def _judge_start(attempt: Attempt, allowance: Allowance, now: float) -> Verdict | None:
    if attempt.trained:
        return None
    pending = [worker for worker in _in_order_of_ending(attempt) if worker.status.phase == "pending"]
    for worker in pending:
        status = worker.status
        grace = 0 if status.trouble == "hopeless" else TROUBLE_SECONDS
        if status.trouble and now - worker.troubled_since[status.cure] >= grace:
            failure = Failure("setup", status.index, None, f"cannot start: {status.reason}", cure=status.cure)
            return Verdict("hopeless", failure)
    refusal = attempt.refusal if len(attempt.workers) < attempt.size else None
    if refusal and not refusal.for_now:
        return Verdict("hopeless", reason=f"The cluster refuses to make the workers: {refusal.message}")
    if attempt.active_seconds(now) >= allowance.startup:
        why = refusal.message if refusal else _why_not_started(attempt, pending)
        return Verdict("hopeless", reason=f"The workers did not start within startup_timeout: {why}")
    if refusal and now - attempt.refused_at >= _CROWDED_SECONDS:
        return Verdict("crowded", reason=refusal.message)
    return None


def _why_not_started(attempt: Attempt, pending: list[Worker]) -> str:
    if pending:
        status = max((worker.status for worker in pending), key=lambda status: bool(status.reason))
        cure = status.cure or "Raise startup_timeout if the cluster needs longer."
        return f"worker {status.index} is still pending. {status.reason.rstrip('.') or 'No reason is given'}. {cure}"
    if len(attempt.workers) < attempt.size:
        return f"only {len(attempt.workers)} of {attempt.size} exist. Check the cluster's Job controller."
    if attempt.snapshot and attempt.snapshot.absent:
        return (
            f"worker {attempt.snapshot.absent[0]} runs but has not reached worker 0. "
            "Check that DNS works and that no NetworkPolicy blocks traffic between the workers."
        )
    return "they run, but have not reported. Check that the pipeline root answers in the pods."


def _judge_time(attempt: Attempt, allowance: Allowance, now: float) -> Verdict | None:
    if attempt.active_seconds(now) >= allowance.total:
        return Verdict("hopeless", reason="Training did not finish within timeout. Raise it, or train for fewer steps.")
    if attempt.trained and now - attempt.heard_at > allowance.stall + EXIT_SECONDS:
        return Verdict("crashed", Failure("stall", 0, None, "has been silent for longer than stall_timeout"))
    return None
