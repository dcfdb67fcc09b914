"""The root's mount fails at each phase of a run. The run ends in time, with the twin's model or a clear error."""

import re
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

from dev.stores.sandbox import Sandbox
from tests.support import gated_runs
from tests.support.gated_runs import GatedRun, gated_model
from tests.support.waiting import wait_for
from tfx_k8s_trainer._backends.local.launch import GRACE_SECONDS

TIMEOUT = 45
ARGS = {"backend": "local", "timeout": f"{TIMEOUT}s", "startup_timeout": f"{TIMEOUT}s"}
SLACK = 35  # 25 s to remove the workers and to record the end, and 10 s for a busy machine
PHASES = ["publish", "restore", "claim", "start", "training", "save", "commit"]  # the slowest to reach come first
LASTING = [(phase, fault) for phase in PHASES for fault in ("frozen", "gone")]
SIGNALLED = [(phase, "frozen, then SIGTERM") for phase in ("claim", "training")]
BRIEF = [(phase, "away for 3 s") for phase in ("claim", "start")]
REMOUNTED = [("last write", "remounted")]

# The cases wait side by side, but few start at once, or the timeout would pass before they reach their phase.
_starting = threading.Semaphore(2)


class Outcome(NamedTuple):
    model: dict | None
    error: Exception | None
    seconds: float
    workers_left: list[str]
    log: str


def strike(run, fault):
    if fault == "remounted":
        first, second = gated_model.MODEL_FILES
        run.mount.vanish()
        run.open_gate(first)
        run.wait_at_gate(second)
        run.mount.mount()
        run.open_gate(second)
    elif fault == "away for 3 s":
        run.mount.disconnect()
        run.open_gate()
        time.sleep(3)
        run.mount.mount()
    elif fault == "gone":
        run.mount.vanish()
        run.open_gate()
    else:
        run.mount.freeze()
        run.open_gate()
    if fault == "frozen, then SIGTERM":
        time.sleep(4)  # until the driver waits on the mount
        run.driver.process.send_signal(signal.SIGTERM)


def play(phase, fault):
    with Sandbox.temporary() as sandbox:
        run = GatedRun(sandbox, sandbox.folder, phase)
        with _starting:
            run.start(ARGS)
            is_reached = run.wait_at_gate(gated_model.MODEL_FILES[0] if fault == "remounted" else "")
        assert is_reached, f"The run ended before its fault, with {run.driver.result()}."
        strike(run, fault)
        try:
            run.finish(TIMEOUT + GRACE_SECONDS + SLACK)
        except subprocess.TimeoutExpired:
            raise AssertionError("The driver has outlived the timeout and its grace.") from None
        log = "".join(path.read_text() for path in run.export.glob("**/runs/*/attempt-1/logs/rank-0.log"))
        return Outcome(run.model, run.error, run.seconds, workers_left(sandbox), log)


def workers_left(sandbox):
    try:
        wait_for(lambda: not sandbox.clients(), "killed processes to end", 5)
    except TimeoutError:
        return [" ".join(process.cmdline()) for process in sandbox.clients()]
    return []


@pytest.fixture(scope="module")
def outcomes(request, stores_available):
    """The future outcome of each case that was selected."""
    cases = [item.callspec.params for item in request.session.items if item.module is request.module]
    with ThreadPoolExecutor(len(cases)) as threads:
        yield {(case["phase"], case["fault"]): threads.submit(play, **case) for case in cases}


@pytest.mark.parametrize(("phase", "fault"), LASTING)
def test_a_lasting_fault_ends_the_run_within_its_timeout(outcomes, phase, fault):
    outcome = outcomes[phase, fault].result()
    assert_twin_or_clear_error(outcome)
    assert outcome.workers_left == []


@pytest.mark.parametrize(("phase", "fault"), SIGNALLED)
def test_sigterm_ends_a_run_whose_mount_is_frozen(outcomes, phase, fault):
    outcome = outcomes[phase, fault].result()
    assert "stopped by SIGTERM" in str(outcome.error)
    assert outcome.seconds < GRACE_SECONDS + SLACK
    assert outcome.workers_left == []


@pytest.mark.parametrize(("phase", "fault"), BRIEF)
def test_a_brief_fault_at_the_start_is_outlasted(outcomes, phase, fault):
    outcome = outcomes[phase, fault].result()
    assert outcome.error is None
    assert outcome.model == gated_runs.twin()


@pytest.mark.parametrize(("phase", "fault"), REMOUNTED)
def test_a_remount_during_the_last_write_never_gives_half_a_model_and_the_log_goes_on(outcomes, phase, fault):
    outcome = outcomes[phase, fault].result()
    assert_twin_or_clear_error(outcome)
    assert gated_model.LAST_WORDS in outcome.log


def assert_twin_or_clear_error(outcome):
    if outcome.error is None:
        assert outcome.model == gated_runs.twin()
    else:
        cause = str(outcome.error).partition("\n")[0]
        assert "/mount/root" in cause
        assert re.search("does not answer|has vanished|unmounted|is not there|No such file", cause)
