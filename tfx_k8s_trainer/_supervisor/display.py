"""Tells the user how the run is going: plain lines in a log, and a live view in a terminal or a notebook."""

from __future__ import annotations

import collections
import contextlib
import logging
import sys
import time
from collections.abc import Iterator

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tfx_k8s_trainer._config.values import describe_duration
from tfx_k8s_trainer._record import RunRecord
from tfx_k8s_trainer._supervisor.state import Attempt

_log = logging.getLogger("tfx_k8s_trainer")
_STYLES = {"queued": "dim", "starting": "yellow", "training": "green", "lost": "red"}
_WORKERS_SHOWN = 8
_METRICS_SHOWN = 6
_FIRST_LINE_SECONDS, _RAREST_LINE_SECONDS = 10.0, 300.0


class Display:
    def __init__(self, live: Live | None = None) -> None:
        self._live = live
        self._reasons: set[str] = set()
        self._training_attempt = 0
        self._first_step: tuple[int, float] | None = None
        self._pace: float | None = None
        self._line_at = self._drawn_at = 0.0
        self._line_gap = _FIRST_LINE_SECONDS

    def update(self, record: RunRecord, attempt: Attempt) -> None:
        now = time.monotonic()
        self._explain_waiting(attempt, record)
        if not attempt.trained:
            self._first_step = self._pace = None  # nobody knows the time left until it trains again
        elif self._training_attempt != attempt.number:
            self._training_attempt, self._line_at = attempt.number, now
            _log.info("All workers are up; attempt %d is training.", attempt.number)
        if attempt.snapshot and attempt.snapshot.step is not None:
            self._time(attempt.snapshot.step, attempt.heard_at)
        if self._live:
            if now - self._drawn_at >= 0.25:
                self._drawn_at = now
                self._live.update(self._view(record, attempt), refresh=True)
        elif now - self._line_at >= self._line_gap and self._line_at:
            self._line_at, self._line_gap = now, min(self._line_gap * 1.5, _RAREST_LINE_SECONDS)
            _log.info("%s", "; ".join(filter(None, [_phase(attempt), self._steps(record), describe_metrics(record)])))
        self._line_at = self._line_at or now

    def _explain_waiting(self, attempt: Attempt, record: RunRecord) -> None:
        statuses = (worker.status for worker in attempt.workers.values())
        reasons = {status.reason for status in statuses if status.phase == "pending" and status.reason}
        if attempt.queued_since is not None:
            queue = f"the queue {record.args['queue']}" if record.args.get("queue") else "its queue"
            held = f"the Job is suspended until {queue} admits it"
            reasons = {f"{held}: {attempt.queue_reason}" if attempt.queue_reason else held}
        elif attempt.refusal and len(attempt.workers) < attempt.size:
            reasons = {attempt.refusal.message}
        for reason in sorted(reasons - self._reasons)[:_WORKERS_SHOWN]:
            _log.info("Waiting: %s", reason)
        if reasons or attempt.trained:
            self._reasons = reasons

    def _time(self, step: int, at: float) -> None:
        if self._first_step is None or step < self._first_step[0]:
            self._first_step = (step, at)
        elif step > self._first_step[0]:
            self._pace = (at - self._first_step[1]) / (step - self._first_step[0])

    def _steps(self, record: RunRecord) -> str:
        if record.step is None:
            return ""
        if not record.train_steps:
            return f"step {record.step:,}"
        left = record.train_steps - record.step
        remaining = f", {describe_duration(left * self._pace)} left" if self._pace and left > 0 else ""
        return f"step {record.step:,} of {record.train_steps:,}{remaining}"

    def _view(self, record: RunRecord, attempt: Attempt) -> Group:
        elapsed = describe_duration(time.time() - record.attempts[-1].started)
        title = Text.assemble((record.name, "bold"), f"  {_phase(attempt)}", (f"  {elapsed}", "dim"))
        states = [worker.spans[-1].state for worker in record.attempts[-1].workers]
        if len(states) <= _WORKERS_SHOWN:
            cells = [Text(f"worker {index} {state}", _STYLES[state]) for index, state in enumerate(states)]
        else:
            cells = [Text(f"{count} {state}", _STYLES[state]) for state, count in collections.Counter(states).items()]
        steps = Table.grid(padding=(0, 2))
        bar = [ProgressBar(record.train_steps, record.step, width=30)] if record.train_steps and record.step else []
        steps.add_row(*bar, Text(self._steps(record)))
        return Group(title, Text("  ").join(cells), steps, Text(describe_metrics(record)))


def _phase(attempt: Attempt) -> str:
    if attempt.queued_since is not None:
        return "queued"
    if attempt.trained:
        return (
            f"{'finishing' if attempt.snapshot and attempt.snapshot.outcome else 'training'}, attempt {attempt.number}"
        )
    running = sum(worker.status.phase == "running" for worker in attempt.workers.values())
    return f"starting, {running} of {attempt.size} workers running"


def describe_metrics(record: RunRecord) -> str:
    shown = list(record.metrics.items())[:_METRICS_SHOWN]
    return ", ".join(f"{name if name.isprintable() else ascii(name)} {value:.4g}" for name, value in shown)


class _Printer(logging.Handler):
    live: Live | None = None

    def emit(self, record: logging.LogRecord) -> None:
        line = f"Warning: {record.getMessage()}" if record.levelno >= logging.WARNING else record.getMessage()
        with contextlib.suppress(OSError, ValueError):  # a closed stream must not end training
            if self.live:
                self.live.console.print(Text(line), soft_wrap=True)
            else:
                print(line, file=sys.stderr, flush=True)


def _is_not_printed_already(record: logging.LogRecord) -> bool:
    is_ours = record.name.partition(".")[0] == _log.name
    return not is_ours or not any(isinstance(handler, _Printer) for handler in _log.handlers)


def _printer() -> _Printer | None:
    """TFX hides INFO records by default, so the logger gets a handler, unless the application has given it one."""
    if _log.level == logging.NOTSET:
        _log.setLevel(logging.INFO)
    if not _log.handlers:
        _log.addHandler(_Printer())
    for handler in logging.getLogger().handlers:
        stream = getattr(getattr(handler, "python_handler", handler), "stream", None)  # absl wraps its own
        if stream in (sys.stderr, sys.stdout, sys.__stderr__):
            handler.addFilter(_is_not_printed_already)
    return next((handler for handler in _log.handlers if isinstance(handler, _Printer)), None)


@contextlib.contextmanager
def shown() -> Iterator[Display]:
    printer, console = _printer(), Console(stderr=True)
    interactive = console.is_jupyter or (console.is_terminal and not console.is_dumb_terminal)
    if printer is None or printer.live or not interactive:
        yield Display()
        return
    printer.live = Live(
        console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
    )
    try:
        with printer.live:
            yield Display(printer.live)
    finally:
        printer.live = None
