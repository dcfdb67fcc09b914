"""The hub's decisions: the two barriers, preemption, stalls and the outcome. No I/O; the time is passed in."""

from __future__ import annotations

import collections
import math
from typing import Any

from tfx_k8s_trainer._pod.briefing import Briefing
from tfx_k8s_trainer._pod.failure import Failure, cause_first, shorten
from tfx_k8s_trainer._pod.progress import Progress
from tfx_k8s_trainer._pod.snapshot import Outcome, Phase, Snapshot
from tfx_k8s_trainer._pod.wire import SILENCE_SECONDS, Message

EXIT_SECONDS = 60.0  # for ranks to run their exit handlers after the last has returned
_ABORT_SECONDS = 3.0
_CAUSE_SECONDS = 0.2  # how long other failures may take to arrive
_HIDDEN_CAUSE_SECONDS = 2.0  # the same, when those so far all blame a peer
_AGREEMENT_SECONDS = 8.0
_CHECKPOINT_AFTER_LOSS_SECONDS = 5.0
_STACKS_SECONDS = SILENCE_SECONDS + 10  # a worker that sends none has lost its node, and is not stalled
_SHOWN = 8


class Group:
    def __init__(self, briefing: Briefing, attempt: int) -> None:
        self._briefing, self._attempt = briefing, attempt
        self.outbox: list[tuple[str, dict[str, Any]]] = []  # for every agent
        self.phase: Phase = "gathering"
        self.progress = Progress()
        self._outcome: Outcome | None = None
        self._sequence = 0
        self._joined: set[int] = set()
        self._ready: set[int] = set()
        self._finished: set[int] = set()
        self._lost: set[int] = set()
        self._returned: set[int] = set()
        self._failures: dict[tuple[int, int | None], Failure] = {}
        self._warnings: list[str] = []
        self._signalled: int | None = None
        self._polls: dict[int, int] = {}
        self._listening = False
        self._stacks: dict[int, str] | None = None
        self._trained = self._servers_stopped = False
        self._active_at = 0.0
        self._start_at = self._agree_at = self._close_at = self._end_at = math.inf

    def admits(self, worker: object) -> bool:
        open_to_all = self.phase == "gathering" and self._close_at == math.inf
        return open_to_all and worker in range(len(self._briefing.hosts)) and worker not in self._joined

    def join(self, worker: int) -> None:
        self._joined.add(worker)

    def receive(self, worker: int, message: Message, now: float) -> None:
        kind = message["type"]
        if kind == "ready":
            self._ready.add(worker)
            if len(self._ready) == len(self._briefing.hosts):
                self._start_at = now + self._briefing.settle_seconds
        elif kind == "progress":
            self.progress.add(message["rank"], message)
            self._active_at = now
        elif kind == "ping" and message["printed"] and not self.progress.ranks:
            self._active_at = now  # once ranks report, a framework's "still waiting" lines are no progress
        elif kind == "warning" and message["text"] not in self._warnings and len(self._warnings) < _SHOWN:
            self._warnings.append(message["text"])
        elif kind == "returned":
            self._returned.add(message["rank"])
            self._active_at = now
        elif kind == "failed":
            self._fail(Failure(*message["failure"]), now)
        elif kind == "sigterm":
            self._preempt(worker, now)
        elif kind == "polls":
            self._polls[message["rank"]] = message["count"]
            self._listening |= message["listening"] and message["rank"] not in self._returned
        elif kind == "stacks" and self._stacks is not None:
            self._stacks[message["rank"]] = message["text"]
        elif kind == "finished":
            self._finished.add(worker)

    def lose(self, worker: int, how: str, now: float) -> None:
        if worker not in self._finished:
            self._lost.add(worker)
            self._fail(Failure("lost", worker, None, how), now)

    def fence(self, now: float) -> None:
        """A newer attempt has the output now."""
        if self.phase in ("gathering", "training"):
            self._close("fenced", now)

    def tick(self, now: float) -> None:
        if self.phase == "gathering" and now >= self._start_at and self._close_at == math.inf:
            self.phase, self._trained, self._active_at = "training", True, now
            self.outbox.append(("go", {}))
        if self.phase in ("gathering", "training"):
            self._watch(now)
        if self.phase == "closing":
            self._wind_down(now)

    def _watch(self, now: float) -> None:
        stall_timeout, ranks = self._briefing.stall_timeout, self._briefing.num_ranks
        if self._signalled is not None:
            self._watch_preemption(now)
        elif now >= self._close_at or (self._stacks is not None and len(self._stacks) == ranks):
            if not self._failures:
                self._fail(self._stall(), now)
            self._close("failed", now)
        elif self._close_at < math.inf:
            return
        elif len(self._returned) == ranks:
            self._close("succeeded", now)
        elif self._trained and stall_timeout and now - self._active_at > stall_timeout:
            self._stacks, self._close_at = {}, now + _STACKS_SECONDS
            self.outbox.append(("dump", {}))

    def _fail(self, failure: Failure, now: float) -> None:
        if self._outcome is not None:
            return
        self._failures.setdefault((failure.worker, failure.rank), failure)
        if self._signalled is None:
            wait = _HIDDEN_CAUSE_SECONDS if failure.consequence else _CAUSE_SECONDS
        else:  # others may still be writing their checkpoint
            wait = _CHECKPOINT_AFTER_LOSS_SECONDS if failure.kind == "lost" else math.inf
        self._close_at = min(self._close_at, now + wait)

    def _preempt(self, worker: int, now: float) -> None:
        crashed = any(not failure.consequence for failure in self._failures.values())
        if self._signalled is not None or self._outcome is not None or crashed:
            return
        if len(self._returned) == self._briefing.num_ranks:
            return
        self._signalled = worker
        self._agree_at = now + _AGREEMENT_SECONDS
        # A little early, so that logs are saved before the kubelet's SIGKILL.
        self._close_at = now + (max(1.0, self._briefing.grace_seconds - 2) if self._trained else 0)
        self.outbox.append(("hold", {}))

    def _watch_preemption(self, now: float) -> None:
        gone = {rank for _, rank in self._failures if rank is not None}
        gone.update(rank for worker in self._lost for rank in self._briefing.ranks_of(worker))
        ranks = self._briefing.num_ranks
        if self._agree_at < math.inf and (now >= self._agree_at or len(gone | self._polls.keys()) == ranks):
            # No rank is past this call of preempted() yet, so all of them can stop at it.
            self.outbox.append(("stop_at", {"poll": max(self._polls.values(), default=0) + 1}))
            self._agree_at = math.inf
        nobody_saves = not self._listening and len(gone | self._polls.keys()) == ranks
        if nobody_saves or now >= self._close_at or len(gone | self._returned) == ranks:
            self._close("preempted", now)

    def _stall(self) -> Failure:
        """Blames the rank that is furthest behind or, among equals, the one that is not where the others are."""
        stacks = self._stacks or {}
        places = {rank: stacks.get(rank, "") for rank in range(self._briefing.num_ranks) if rank not in self._returned}
        crowd = collections.Counter(places.values())
        rank = min(places, key=lambda rank: (self.progress.step_of(rank) or 0, crowd[places[rank]]), default=0)
        return Failure(
            "stall",
            rank // self._briefing.ranks_per_worker,
            rank,
            f"made no progress for {self._briefing.stall_timeout:g} s",
            shorten(stacks.get(rank) or "It did not answer the request for its stack."),
            "Every rank's stack is in its log. If it was only slow, raise stall_timeout or call worker.report more.",
        )

    def _close(self, outcome: Outcome, now: float) -> None:
        self.phase, self._outcome = "closing", outcome
        # After a checkpoint, too, ranks may have writes to finish as they exit.
        orderly = len(self._returned) == self._briefing.num_ranks and outcome in ("succeeded", "preempted")
        patience = EXIT_SECONDS if outcome == "succeeded" else max(1.0, self._close_at - now)
        self.outbox.append(("release", {"seconds": patience}) if orderly else ("abort", {}))
        self._end_at = now + _ABORT_SECONDS + (patience if orderly else 0)

    def _wind_down(self, now: float) -> None:
        if self._briefing.num_ps and 0 in self._finished | self._lost and not self._servers_stopped:
            self._servers_stopped = True
            self.outbox.append(("abort", {}))  # servers never exit by themselves
        if now >= self._end_at or self._joined <= self._finished | self._lost:
            self.phase = "ended"

    def snapshot(self) -> Snapshot:
        self._sequence += 1
        workers = range(len(self._briefing.hosts))
        return Snapshot(
            launch=self._briefing.launch,
            attempt=self._attempt,
            sequence=self._sequence,
            phase=self.phase,
            outcome=self._outcome,
            trained=self._trained,
            absent=tuple(worker for worker in workers if worker not in self._joined)[:_SHOWN],
            unfinished=tuple(worker for worker in workers if self.phase == "ended" and worker not in self._finished),
            signalled=self._signalled,
            failures=tuple(cause_first(self._failures.values())[:3]),
            warnings=tuple(self._warnings),
            step=self.progress.step,
            metrics=tuple(self.progress.metrics().items()),
        )
