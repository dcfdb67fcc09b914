"""Runs attempts until one succeeds or no other is allowed."""

from __future__ import annotations

import contextlib
import logging
import math
import queue
import random
import secrets
import threading
import time
from collections.abc import Callable, Iterator

from tfx_k8s_trainer import _storage
from tfx_k8s_trainer._backends import Backend, Launch
from tfx_k8s_trainer._config import values
from tfx_k8s_trainer._errors import TrainingError
from tfx_k8s_trainer._events import Event
from tfx_k8s_trainer._plan import Plan
from tfx_k8s_trainer._pod import snapshot as snapshots
from tfx_k8s_trainer._pod.layout import VOID_TICKET, Ticket
from tfx_k8s_trainer._supervisor import diagnosis, restarts
from tfx_k8s_trainer._supervisor.journal import Journal
from tfx_k8s_trainer._supervisor.state import Attempt, observe
from tfx_k8s_trainer._supervisor.verdict import REPLACED, WITHDRAWN, Allowance, Kind, Verdict, judge

_log = logging.getLogger(__name__)
_TICK_SECONDS = 0.25
_REST_PER_WORKER = 0.0005  # a look at the group costs in proportion to its size, so a large one gets fewer


class StoppedError(TrainingError):
    """Somebody asked for the end."""


class Supervisor:
    def __init__(self, plan: Plan, backend: Backend, journal: Journal) -> None:
        self._plan, self._backend, self._journal = plan, backend, journal
        self._launch: Launch | None = None
        self._history: list[Kind] = []
        self._total_spent = self._startup_spent = 0.0

    def run(self) -> Ticket:
        """Returns the ticket of the attempt that succeeded. However it ends, no worker is left."""
        try:
            return self._run()
        finally:
            if self._launch:
                self._end_launch(None, restarting=False)

    def _run(self) -> Ticket:
        number, pause, has_trained = self._journal.next_attempt, 0.0, False
        while True:
            attempt, verdict = self._attempt(number, pause)
            verdict = restarts.reconsider(verdict, has_trained and not attempt.trained)
            has_trained |= attempt.trained
            ended_at = time.monotonic()
            self._account(attempt, verdict, ended_at)
            retry = restarts.pause_before_retry(self._history, self._plan.args, random.random())
            if retry is not None and not self._journal.is_ours():
                retry, verdict = None, REPLACED
            if not (retry is not None and verdict.kind == "preempted" and self._carry_over()):
                withdrawn = self._end_launch(attempt, restarting=retry is not None)
                if withdrawn and verdict.kind in ("preempted", "crowded"):
                    retry, verdict = None, WITHDRAWN
            cause = diagnosis.cause(verdict, attempt, self._plan)
            self._journal.end_attempt(verdict, cause)
            if verdict.kind == "succeeded":
                return Ticket(attempt.launch, number)
            if retry is None:
                error = StoppedError if verdict.kind == "stopped" else TrainingError
                raise error(diagnosis.explain(verdict, attempt, self._plan, ended_at))
            pause = retry
            if verdict.kind != "crowded":
                _log.warning("Attempt %d ended: %s\nRestarting the group in %.0f s.", number, cause, pause)
                number += 1

    def _account(self, attempt: Attempt, verdict: Verdict, now: float) -> None:
        self._history.append(verdict.kind)
        spent = attempt.active_seconds(now)
        self._total_spent += spent
        self._startup_spent = self._startup_spent + spent if verdict.kind == "crowded" else 0.0

    def _attempt(self, number: int, pause: float) -> tuple[Attempt, Verdict]:
        fresh = self._launch is None
        if self._launch is None:
            self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
            self._launch = self._backend.new_launch(secrets.token_hex(2), self._events.put)
        attempt = Attempt(self._launch.name, number, self._plan.size, time.monotonic())
        self._journal.begin_attempt(Ticket(attempt.launch, number))
        if fresh:
            self._launch.start(pause)
        allowance = self._allowance(pause, self._launch.grace_seconds)
        with _stored_snapshots(self._plan.folder.state(number), self._events.put):
            while True:
                for event in _take_all(self._events):
                    attempt = observe(attempt, event, time.monotonic())
                    self._journal.note(event)
                self._journal.update(attempt)
                if verdict := judge(attempt, allowance, time.monotonic()):
                    return attempt, verdict
                time.sleep(attempt.size * _REST_PER_WORKER)

    def _allowance(self, pause: float, grace: float) -> Allowance:
        args = self._plan.args
        back_off = 0 if self._history[-1:] == ["crowded"] else pause
        return Allowance(
            startup=values.seconds(args.startup_timeout) - self._startup_spent + back_off,
            total=values.seconds(args.timeout) - self._total_spent if args.timeout else math.inf,
            grace=grace,
            stall=values.seconds(args.stall_timeout) if args.stall_timeout else math.inf,
        )

    def _carry_over(self) -> bool:
        assert self._launch
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        kept = self._launch.carry_over(events.put)
        if kept:
            self._events = events
        return kept

    def _end_launch(self, attempt: Attempt | None, restarting: bool) -> bool:
        assert self._launch
        snapshot = attempt.snapshot if attempt else None
        finished: set[int] = set()
        if snapshot and snapshot.phase == "ended":
            finished = set(range(self._plan.size)) - set(snapshot.unfinished)
        elif self._journal.is_ours():
            with contextlib.suppress(OSError):  # tells a hub that still lives, wherever it is, to end its group
                self._plan.folder.write_ticket(VOID_TICKET)
        withdrawn = self._launch.stop(finished, restarting)
        self._launch = None
        return withdrawn


def _take_all(events: queue.SimpleQueue[Event]) -> list[Event]:
    try:
        first = events.get(timeout=_TICK_SECONDS)
    except queue.Empty:
        return []
    return [first, *(events.get() for _ in range(events.qsize()))]


@contextlib.contextmanager
def _stored_snapshots(path: str, emit: Callable[[Event], None]) -> Iterator[None]:
    """The second way to hear from the hub, for when the API server or the log is not to be had."""
    done = threading.Event()

    def keep_reading() -> None:
        while not done.wait(3 if _storage.is_uri(path) else 1):
            with contextlib.suppress(OSError):
                if snapshot := snapshots.decode(_storage.read(path)):
                    emit(snapshot)

    threading.Thread(target=keep_reading, daemon=True).start()
    try:
        yield
    finally:
        done.set()
