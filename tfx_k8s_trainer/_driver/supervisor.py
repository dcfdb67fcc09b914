"""Launches workers, acts on the controller's decisions, and removes them. All its I/O goes through its arguments."""

from __future__ import annotations

import contextlib
import logging
import random
import secrets
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from tfx_k8s_trainer._backends import Emit, Launch
from tfx_k8s_trainer._backends.events import Event
from tfx_k8s_trainer._driver import controller
from tfx_k8s_trainer._driver.controller import Clocks, Conclude, Controller, Limits, Relaunch
from tfx_k8s_trainer._driver.interruption import Interrupted
from tfx_k8s_trainer._driver.launch_state import View
from tfx_k8s_trainer._protocol import policy, timeouts
from tfx_k8s_trainer._protocol.causes import Failure
from tfx_k8s_trainer._protocol.folder import Ticket
from tfx_k8s_trainer._protocol.group_status import Ending, Result, Snapshot

_log = logging.getLogger(__name__)
_AFTER_GRACE_SECONDS = 5.0
_FORGOTTEN = ("quota", "stepped_down", "overprivileged")  # by the next launch


class Inbox(Protocol):
    def put(self, event: Event) -> None: ...

    def take(self) -> list[Event]:
        """Waits a moment at most."""

    def now(self) -> float: ...


class Ledger(Protocol):
    """The run folder, as far as launches go."""

    def issue(self, ticket: Ticket) -> None: ...

    def revoke(self) -> None:
        """Tells a hub that still lives, wherever it is, to end its group."""

    def last_snapshot(self) -> Snapshot | None: ...

    def result(self, view: View) -> Result | None: ...

    def following(self, emit: Emit) -> contextlib.AbstractContextManager[None]:
        """Emits the snapshots that are stored, for when the API server or the log is not to be had."""


class Observer(Protocol):
    def note(self, event: Event) -> None: ...

    def update(self, view: View, history: list[Ending]) -> None: ...

    def warn(self, text: str) -> None: ...


class Outcome(NamedTuple):
    result: Result | None
    failure: Failure | None = None
    ending: Ending | None = None  # the one that spent a budget, or was fatal


class Supervisor:
    def __init__(
        self,
        size: int,
        limits: Limits,
        new_launch: Callable[[str, Emit], Launch],
        new_inbox: Callable[[], Inbox],
        ledger: Ledger,
        observer: Observer,
        step_down: Callable[[Failure], str | None] = lambda failure: None,
    ) -> None:
        self._step_down = step_down
        self._size, self._limits, self._ledger, self._observer = size, limits, ledger, observer
        self._new_launch, self._new_inbox = new_launch, new_inbox
        self._clocks = Clocks()
        self._bad_nodes: set[str] = set()
        self._releases = 0
        self._is_restarting = False

    def run(self, ticket: Ticket, adopt: bool = False, once_started: Callable[[], object] | None = None) -> Outcome:
        """However it ends, no worker is left, unless another engine has taken them over."""
        pause = 0.0
        if adopt and (last := self._ledger.last_snapshot()):
            self._clocks.total = policy.seconds_trained(last.endings)
        while True:
            with self._attached(ticket) as (launch, view, inbox):
                if adopt:
                    self._hear_last_word(view, inbox.now())
                    launch.adopt()
                else:
                    self._ledger.issue(ticket)
                    launch.start(pause, self._bad_nodes)
                    if once_started:
                        once_started()
                verdict = self._watch(launch, view, inbox)
                if isinstance(verdict, Conclude) and verdict.failure and (warning := self._step_down(verdict.failure)):
                    self._observer.warn(warning)
                    verdict = Relaunch(Failure("stepped_down", warning))
                self._is_restarting = isinstance(verdict, Relaunch)
            history = self._close_history(view, verdict.failure, inbox.now())
            # The hub may have stored its result, and died before it could say so.
            is_wanted = verdict.failure is None or verdict.failure.category != "stop"
            if is_wanted and (result := self._ledger.result(view)):
                return Outcome(result)
            if isinstance(verdict, Conclude):
                return Outcome(None, verdict.failure or _UNREADABLE, verdict.ending)
            if view.halt:
                return Outcome(None, view.halt)
            history = [it for it in history if it.failure and it.failure.cause not in _FORGOTTEN]
            decision = policy.decide(history, self._limits.budgets)
            if decision.last_straw:
                return Outcome(None, decision.last_straw.failure, decision.last_straw)
            pause, adopt = self._pause_after(verdict.failure, decision.pause), False
            number = view.snapshot.next_attempt if view.snapshot else ticket.attempt
            ticket = Ticket(new_launch_name(), number, tuple(history), ticket.shape)

    def retire(self, ticket: Ticket) -> None:
        """Ends a launch that an earlier engine has left. Its ranks may checkpoint first."""
        with self._attached(ticket) as (launch, _, _):
            launch.adopt()
            self._is_restarting = True

    @contextlib.contextmanager
    def _attached(self, ticket: Ticket) -> Iterator[tuple[Launch, View, Inbox]]:
        inbox, view = self._new_inbox(), View(ticket, self._size)
        launch, self._is_restarting = self._new_launch(ticket.launch, inbox.put), False
        with self._ledger.following(inbox.put):
            try:
                yield launch, view, inbox
            finally:
                self._stop(launch, view, inbox)

    def _watch(self, launch: Launch, view: View, inbox: Inbox) -> Conclude | Relaunch:
        deciding = Controller(view, self._limits, self._clocks, inbox.now())
        while True:
            self._take_news(view, inbox)
            decision = deciding.decide(inbox.now())
            self._observer.update(view, view.history(inbox.now()))
            self._bad_nodes |= controller.bad_nodes(view)
            if not isinstance(decision, list):
                return decision
            for vacancy in decision:
                launch.replace(vacancy.worker, vacancy.pod, self._bad_nodes)

    def _take_news(self, view: View, inbox: Inbox) -> None:
        for event in inbox.take():
            view.observe(event, inbox.now())
            self._observer.note(event)

    def _stop(self, launch: Launch, view: View, inbox: Inbox) -> None:
        if view.halt and view.halt.cause == "superseded":
            launch.detach()
            return
        try:
            if not (view.snapshot and view.snapshot.phase == "ended"):
                self._let_ranks_finish(launch, view, inbox)
        except Interrupted:
            _log.info("Ending the workers at once.")
            self._is_restarting = False
            raise
        finally:
            if not (view.snapshot and view.snapshot.phase == "ended"):
                self._ledger.revoke()
            launch.remove(patiently=self._is_restarting)

    def _let_ranks_finish(self, launch: Launch, view: View, inbox: Inbox) -> None:
        """Returns when no rank can be writing a checkpoint any more."""
        self._hear_last_word(view, inbox.now())
        self._observer.update(view, view.history(inbox.now()))
        view.is_stopping = True
        if not launch.terminate(patiently=self._is_restarting):
            return
        self._take_news(view, inbox)
        deadline = inbox.now() + max(self._limits.grace + _AFTER_GRACE_SECONDS, timeouts.SILENCE)
        if view.is_training:
            _log.info("Stopping the workers. They have up to %.0f s to checkpoint.", self._limits.grace)
        while _may_be_training(view) and inbox.now() < deadline:
            self._take_news(view, inbox)
        self._observer.update(view, view.history(inbox.now()))

    def _hear_last_word(self, view: View, now: float) -> None:
        if last := self._ledger.last_snapshot():
            view.observe(last, now)

    def _close_history(self, view: View, failure: Failure | None, now: float) -> list[Ending]:
        if not view.has_succeeded:
            self._hear_last_word(view, now)
        history, snapshot = view.history(now), view.snapshot
        closed = {ending.attempt for ending in history if ending.started is not None}
        if failure and snapshot and snapshot.is_running and snapshot.attempt not in closed:
            history.append(snapshot.cut_off(failure, now))
        elif failure and self._is_restarting and len(history) == len(view.ticket.endings):
            history.append(Ending(view.attempt, failure, now))  # every launch must cost something, or it would loop
        self._observer.update(view, history)
        return history

    def _pause_after(self, failure: Failure, pause: float) -> float:
        if failure.cause == "stepped_down":
            return 0
        if failure.cause != "quota":
            self._clocks.startup = -pause
            _log.warning("Starting all workers afresh in %.0f s.", pause)
            return pause
        self._releases += 1  # runs that each held part of a quota must not come back together
        return min(20.0, 2.0 ** min(self._releases + 1, 10)) * random.random()


_UNREADABLE = Failure("storage", "Training has succeeded, but its result cannot be read. Run again to get it.")


def new_launch_name() -> str:
    return secrets.token_hex(2)


def _may_be_training(view: View) -> bool:
    """A hub that is between attempts says so. Without it, only the pods' end shows that their ranks are gone."""
    if view.snapshot is None or not view.snapshot.is_running:
        return False
    pods = (pod.status for pod in view.pods.values())
    return any(status.phase in ("running", "terminating") and not status.unreachable for status in pods)
