import io
import logging
import types

import pytest
from rich.console import Console
from rich.live import Live

from tfx_k8s_trainer._events import WorkerStatus
from tfx_k8s_trainer._pod.snapshot import Snapshot
from tfx_k8s_trainer._record import AttemptRecord, RunRecord, Span, WorkerRecord
from tfx_k8s_trainer._supervisor import display
from tfx_k8s_trainer._supervisor.state import Attempt, observe


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=1.0)
    monkeypatch.setattr(display, "time", types.SimpleNamespace(monotonic=lambda: clock.now, time=lambda: clock.now))
    return clock


def record_of(size):
    workers = [WorkerRecord(index=index, spans=[Span(state="training", start=0, end=0)]) for index in range(size)]
    attempts = [AttemptRecord(number=1, started=0, workers=workers)]
    return RunRecord(name="taxi", started=0, run_dir="/runs/taxi", args={}, train_steps=10_000, attempts=attempts)


def train(shown, clock, seconds, size=2):
    """One step a second."""
    record, attempt = record_of(size), Attempt("ab12", 1, size, started=0)
    for step in range(1, seconds + 1):
        clock.now, record.step, record.metrics = float(step), step, {"[bold]loss": 0.25}
        attempt = observe(attempt, Snapshot("ab12", 1, step, "training", trained=True, step=step), clock.now)
        shown.update(record, attempt)


@pytest.mark.parametrize(("size", "workers"), [(2, "worker 0 training  worker 1 training"), (1000, "1000 training")])
def test_the_live_view_has_the_phase_the_workers_the_step_the_metrics_and_the_time_left(clock, size, workers):
    screen = io.StringIO()
    with Live(console=Console(file=screen, width=100), auto_refresh=False) as live:
        train(display.Display(live), clock, seconds=10, size=size)
    expected = ["training, attempt 1", workers, "step 10 of 10,000, 2 h 46 min left", "[bold]loss 0.25"]
    assert [text for text in expected if text not in screen.getvalue()] == []


def test_a_log_file_gets_a_few_plain_lines_an_hour(clock, caplog):
    caplog.set_level(logging.INFO, "tfx_k8s_trainer")
    train(display.Display(), clock, seconds=3600)
    assert 10 < len(caplog.messages) < 25
    assert caplog.messages[1] == "training, attempt 1; step 11 of 10,000, 2 h 46 min left; [bold]loss 0.25"


def test_no_time_left_is_promised_while_the_next_attempt_waits(clock, caplog):
    caplog.set_level(logging.INFO, "tfx_k8s_trainer")
    shown = display.Display()
    train(shown, clock, seconds=5)
    clock.now += 100
    shown.update(record_of(2).model_copy(update={"step": 5}), Attempt("ab12", 2, 2, started=0, queued_since=0))
    assert caplog.messages[-1] == "queued; step 5 of 10,000"


def test_each_change_in_why_workers_wait_is_said_once(clock, caplog):
    caplog.set_level(logging.INFO, "tfx_k8s_trainer")
    shown, attempt = display.Display(), Attempt("ab12", 1, 2, started=0)
    for worker, reason in [(0, "no node"), (1, "no node"), (0, "no node"), (0, "pulling"), (1, "pulling")]:
        attempt = observe(attempt, WorkerStatus(worker, "pending", reason=reason), clock.now)
        shown.update(record_of(2), attempt)
    assert caplog.messages == ["Waiting: no node", "Waiting: pulling"]
