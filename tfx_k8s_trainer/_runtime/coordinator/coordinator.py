"""The meeting point in worker 0: one thread that serves every agent's connection, and runs the Group."""

from __future__ import annotations

import functools
import os
import queue
import time
from collections.abc import Callable

from tfx_k8s_trainer import _debug
from tfx_k8s_trainer._protocol import causes, codec, messages, timeouts, wire
from tfx_k8s_trainer._protocol.causes import Failure
from tfx_k8s_trainer._protocol.folder import Ticket
from tfx_k8s_trainer._protocol.group_status import Result, Snapshot
from tfx_k8s_trainer._protocol.job_spec import POD_VARIABLE, Briefing
from tfx_k8s_trainer._runtime.coordinator import state_writer
from tfx_k8s_trainer._runtime.coordinator.rendezvous import Group
from tfx_k8s_trainer._runtime.coordinator.server import Switchboard
from tfx_k8s_trainer._runtime.shared import bootstrap
from tfx_k8s_trainer._runtime.shared.console import Console

_TICK_SECONDS = 0.1
_PRINT_SECONDS = 1.0
_DETAILS_SECONDS = 15.0
_ENDINGS_PRINTED = 2


def serve_beside(
    agent: Callable[[], Failure | None], briefing: Briefing, ticket: Ticket, console: Console
) -> Failure | None:
    """Runs worker 0's agent, and returns its answer once the hub has ended too."""
    lead: list[tuple[int, Snapshot | None]] = []

    def take_the_lead() -> None:
        lead.append(state_writer.take_the_lead(briefing, console.write))

    bootstrap.insist(briefing, "write to the pipeline root at", briefing.run_dir, take_the_lead, console.write)
    number, previous = lead[0]
    if number > 1 and bootstrap.is_over(briefing):
        return None
    hub = Hub(briefing, number, ticket, previous, console)
    thread = _debug.start_thread(hub.serve, hub.break_down)
    farewell = agent()
    hub.note_agent_gone()
    thread.join()  # the grace period bounds this after a SIGTERM; otherwise the hub has ended, or is about to
    return None if hub.has_ended_the_run else farewell


class Hub:
    def __init__(
        self, briefing: Briefing, number: int, ticket: Ticket, previous: Snapshot | None, console: Console
    ) -> None:
        self._briefing, self._console = briefing, console
        self._epoch = time.time() - time.monotonic()
        self._group = group = Group(briefing, number, os.environ[POD_VARIABLE], ticket, previous, self._now())
        self._board = Switchboard(briefing, group, console, self._now)
        self._work: queue.SimpleQueue[Callable[[float], None]] = queue.SimpleQueue()
        self._scribe = state_writer.Scribe(
            briefing,
            number,
            ticket,
            stored=functools.partial(self._post, group.note_stored),
            sealed=functools.partial(self._post, group.note_sealed),
            fenced=functools.partial(self._post, self._on_fenced),
        )
        self._is_fenced = self._is_revoked = False
        self._printed: Snapshot | None = None
        self._stage: object = None
        self._value = "null"
        self._printed_at = self._offered_at = self._details_at = 0.0

    def serve(self) -> None:
        _debug.start_thread(self._scribe.run, functools.partial(self._post, self._on_internal_error))
        while not self._group.is_over and not self._is_fenced:
            self._serve_a_moment()
            if not self._group.is_over:
                self._publish(self._now())
        if not self._is_fenced:
            self._finish()
        if self._is_revoked or self._group.phase == "ended":
            self._board.send(range(len(self._briefing.hosts)), messages.Dismiss())
        elif self._is_fenced:
            self._board.send([0], messages.Dismiss(Failure("preempted", "has given way to a newer pod", 0)))
        self._board.close()

    def break_down(self, error: Exception) -> None:
        """Worker 0's termination message then tells the engine."""
        self._board.send([0], messages.Dismiss(causes.internal_error(error, _debug.describe(error), 0)))
        self._board.close()

    @property
    def has_ended_the_run(self) -> bool:
        return self._group.phase == "ended"

    def note_agent_gone(self) -> None:
        self._post(self._group.note_own_agent_gone)

    def _now(self) -> float:
        """Seconds since the epoch, on a clock that never jumps."""
        return self._epoch + time.monotonic()

    def _post(self, function: Callable[..., None], *arguments: object) -> None:
        self._work.put(functools.partial(function, *arguments))
        self._board.wake()

    def _on_fenced(self, is_revoked: bool, now: float) -> None:
        self._is_fenced, self._is_revoked = True, is_revoked

    def _on_internal_error(self, error: Exception, now: float) -> None:
        raise error

    def _serve_a_moment(self) -> None:
        group = self._group
        self._board.serve(_TICK_SECONDS)
        while not self._work.empty():
            self._work.get()(self._now())
        group.storage_trouble = self._scribe.trouble
        group.tick(self._now())
        while group.outbox:
            self._board.send(*group.outbox.pop(0))
        while group.unresponsive:
            self._board.hang_up(group.unresponsive.pop(), "does not end its ranks")

    def _publish(self, now: float) -> None:
        group, attempt = self._group, self._group.attempt
        is_new_stage = group.stage != self._stage
        if not is_new_stage and now - self._offered_at < _PRINT_SECONDS:
            return
        self._stage, self._offered_at = group.stage, now
        self._scribe.details.update(group.details)
        group.details.clear()
        is_sealing = is_new_stage and group.phase == "sealing"
        if attempt and (is_sealing or (attempt.progress.ranks and now - self._details_at >= _DETAILS_SECONDS)):
            self._details_at, self._scribe.details[attempt.members.attempt] = now, attempt.progress.details()
        self._scribe.snapshot = snapshot = group.snapshot()
        if attempt and is_sealing:
            output = group.output_dir.removeprefix(self._briefing.run_dir).lstrip("/")
            self._value = attempt.value
            self._scribe.unsealed = Result(group.ending(None, now), output, (), (), attempt.value, snapshot.metrics)
        if is_new_stage and group.phase not in ("training", "draining"):
            self._scribe.hurry.set()
        self._print(snapshot, now)

    def _print(self, snapshot: Snapshot, now: float) -> None:
        snapshot = snapshot._replace(endings=snapshot.endings[-_ENDINGS_PRINTED:])
        is_news = not self._printed or snapshot._replace(sequence=0) != self._printed._replace(sequence=0)
        if is_news or now - self._printed_at >= timeouts.REPEAT:
            self._printed, self._printed_at = snapshot, now
            self._console.write(wire.STATE_PREFIX + codec.encode(snapshot).decode())

    def _finish(self) -> None:
        """The last snapshot is printed only when everything that it vouches for is in place."""
        last = self._group.snapshot()._replace(value=self._value if self._briefing.ticket else None)
        self._scribe.details.update(self._group.details)
        storing = _debug.start_thread(lambda: self._scribe.finish(last), lambda error: None)
        storing.join(_TICK_SECONDS)
        while storing.is_alive():
            self._board.serve(_TICK_SECONDS / 10)
        self._print(last, self._now())
