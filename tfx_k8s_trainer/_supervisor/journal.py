"""Keeps the run folder: who owns it, a folder for each attempt, and the run record."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import secrets
import time
from typing import Literal

from tfx_k8s_trainer import _record, _storage
from tfx_k8s_trainer._errors import ConfigError
from tfx_k8s_trainer._events import ClusterNote, Event
from tfx_k8s_trainer._plan import Plan
from tfx_k8s_trainer._pod.layout import Ticket
from tfx_k8s_trainer._record import AttemptRecord, EventRecord, RankRecord, RunRecord, Span, WorkerRecord, WorkerState
from tfx_k8s_trainer._supervisor.display import Display
from tfx_k8s_trainer._supervisor.state import Attempt
from tfx_k8s_trainer._supervisor.verdict import Verdict

_log = logging.getLogger(__name__)
_SAVE_SECONDS = 60.0
_MAX_EVENTS = 500


class Journal:
    def __init__(self, plan: Plan, display: Display) -> None:
        self._plan, self._folder, self._display = plan, plan.folder, display
        self._owner = secrets.token_hex(8).encode()
        self._workers_mode = 0o755 if plan.args.backend == "local" else 0o777  # a pod may run as any user
        self._saved_at = time.monotonic()
        tpu = plan.tpu if plan.args.backend != "local" else None
        self.record = RunRecord(
            name=plan.name,
            started=time.time(),
            run_dir=plan.run_dir,
            lineage=plan.lineage,
            args=_record.without_secrets(plan.args),
            ranks_per_worker=plan.ranks_per_worker,
            accelerators=tpu.chips if tpu else plan.args.num_gpus_per_worker,
            train_steps=plan.task.fn_args.get("train_steps"),
        )

    def take_ownership(self) -> None:
        """From now on an earlier executor of this output neither restarts its group nor writes here."""
        _storage.make_folder(self._plan.run_dir)
        _storage.write(self._folder.owner, self._owner)

    def is_ours(self) -> bool:
        try:
            return _storage.read(self._folder.owner) == self._owner
        except OSError as error:
            return not isinstance(error, FileNotFoundError)

    def open(self, code: bytes) -> None:
        """Goes on from an unfinished run of the same step. Anything else here is replaced, as its output is."""
        try:
            earlier = _record.read(self._folder.record)
        except (FileNotFoundError, ConfigError):
            earlier = None
        if earlier and earlier.status != "succeeded" and earlier.lineage == self.record.lineage:
            self.record.started, self.record.attempts = earlier.started, earlier.attempts
            for attempt in self.record.attempts:
                attempt.outcome = attempt.outcome or "stopped"
            _log.info("This step has run before; going on from %s.", self._plan.checkpoint_dir)
        elif earlier:
            _storage.remove(self._plan.run_dir)
            self.take_ownership()
        _storage.write(self._folder.code, code)
        _storage.make_folder(self._folder.model_run, self._workers_mode)
        if os.path.isdir(os.path.dirname(self._plan.checkpoint_dir)):  # otherwise it may exist only in the pods
            with contextlib.suppress(OSError):
                _storage.make_folder(self._plan.checkpoint_dir, self._workers_mode)

    @property
    def next_attempt(self) -> int:
        return len(self.record.attempts) + 1

    def begin_attempt(self, ticket: Ticket) -> None:
        if ticket.attempt == self.next_attempt:
            workers = [WorkerRecord(index=index) for index in range(self._plan.size)]
            self.record.attempts.append(AttemptRecord(number=ticket.attempt, started=time.time(), workers=workers))
        self._save()
        for folder in (self._folder.attempt(ticket.attempt), self._folder.logs(ticket.attempt)):
            _storage.make_folder(folder, self._workers_mode)
        self._folder.write_ticket(ticket)

    def note(self, event: Event) -> None:
        if isinstance(event, ClusterNote):
            events = self.record.attempts[-1].events
            events.append(EventRecord(time=time.time(), **vars(event)))
            del events[:-_MAX_EVENTS]

    def update(self, attempt: Attempt) -> None:
        now, record = time.time(), self.record
        for entry in record.attempts[-1].workers:
            worker = attempt.workers.get(entry.index)
            if worker:
                entry.pod, entry.node = worker.status.pod, worker.status.node
                record.image_digest = worker.status.image_digest or record.image_digest
            _extend(entry, _state_of(entry.index, attempt), record.attempts[-1].started, now)
        if snapshot := attempt.snapshot:
            record.step = record.step if snapshot.step is None else snapshot.step
            record.metrics.update(snapshot.metrics)
            for text in snapshot.warnings:
                self.warn(text)
        self._display.update(record, attempt)
        if time.monotonic() - self._saved_at > _SAVE_SECONDS:
            self._save()

    def warn(self, text: str) -> None:
        if text not in self.record.warnings:
            self.record.warnings.append(text)
            _log.warning("%s", text)

    def end_attempt(self, verdict: Verdict, cause: str) -> None:
        if verdict.kind == "crowded":  # the same attempt goes on with another launch
            return
        entry, failure = self.record.attempts[-1], verdict.failure
        entry.outcome = "failed" if verdict.kind == "hopeless" else verdict.kind
        entry.cause = cause
        if failure:
            first_rank = failure.worker * self._plan.ranks_per_worker
            entry.failed_rank = first_rank if failure.rank is None else failure.rank
        self._close(entry)
        if failure:
            _extend(entry.workers[failure.worker], "lost", entry.started, time.time())

    def finish(self, status: Literal["succeeded", "failed", "stopped"], error: str = "") -> None:
        self.record.status, self.record.error, self.record.ended = status, error, time.time()
        for entry in self.record.attempts[-1:]:
            if entry.outcome is None:
                entry.outcome = status
                self._close(entry)
        self._save()

    def _close(self, entry: AttemptRecord) -> None:
        entry.ended = time.time()
        with contextlib.suppress(OSError, ValueError):  # a hub that died early has left none
            details = json.loads(_storage.read(self._folder.details(entry.number)))
            entry.curves = {name: list(map(tuple, points)) for name, points in details["curves"].items()}
            ranks = [RankRecord(rank=rank, **facts) for rank, facts in details["ranks"].items()]
            entry.ranks = sorted(ranks, key=lambda rank: rank.rank)

    def _save(self) -> None:
        self._saved_at = time.monotonic()
        try:
            if self.is_ours():
                _storage.write(self._folder.record, self.record.encode())
        except OSError as error:
            _log.warning("Cannot save the run record: %s", error)


def _state_of(index: int, attempt: Attempt) -> WorkerState:
    worker, snapshot = attempt.workers.get(index), attempt.snapshot
    if worker and (worker.status.phase == "lost" or worker.status.failure):
        return "lost"
    if snapshot and snapshot.trained:
        return "training"
    return "starting" if worker and (worker.status.node or worker.status.phase != "pending") else "queued"


def _extend(worker: WorkerRecord, state: WorkerState, started: float, now: float) -> None:
    if worker.spans:
        worker.spans[-1].end = now
    if not worker.spans or worker.spans[-1].state != state:
        worker.spans.append(Span(state=state, start=now if worker.spans else started, end=now))
