"""The executor is interrupted, killed or run again."""

import os
import signal

import pytest

from tests.support import pods
from tests.support.training import PATIENCE, Training
from tests.support.waiting import wait_for


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_an_interrupt_removes_everything_and_is_a_failed_execution(namespace, number):
    training = Training.on(namespace)
    executor = training.spawn()
    training.started(0), training.started(1)
    os.kill(executor.pid, number)
    executor.join(PATIENCE)
    assert f"TrainingError: Training was stopped by {number.name}" in (training.control / "error").read_text()
    training.assert_failed()
    assert training.record()["status"] == "stopped"
    namespace.assert_empty()


def test_the_lease_is_renewed_while_the_executor_lives_and_ends_the_job_after_sigkill(namespace):
    training = Training.on(namespace, orphan_timeout="8s")
    executor = training.spawn()
    training.started(0), training.started(1)

    def deadline():
        return namespace.get("jobs")[0]["spec"]["activeDeadlineSeconds"]

    wait_for(lambda: deadline() >= 26, "the Job to outlive its first deadline of 12 s")
    assert training.outcomes() == [None]
    executor.kill()
    namespace.assert_empty(120)
    assert training.artifacts("Model") == []


def test_a_step_that_is_run_again_replaces_its_live_job_and_resumes(namespace):
    training = Training.on(namespace)
    executor = training.spawn()
    training.started(0), training.started(1)
    old = pods.name_of(namespace.get("jobs")[0])
    executor.kill()
    executor.join()
    training.start()
    assert training.started(0, attempt=2)["first_step"] > 0
    assert (
        {
            pod["metadata"]["labels"]["job-name"]
            for pod in namespace.get("pods")
            if "deletionTimestamp" not in pod["metadata"]
        }
        == {pods.name_of(job) for job in namespace.get("jobs")}
        != {old}
    )
    training.finish().result()
    assert training.outcomes() == ["stopped", "succeeded"]
    namespace.assert_empty()


def test_deleting_the_job_stops_the_run_for_good(namespace):
    training = Training.on(namespace).start()
    training.started(0), training.started(1)
    namespace.kubectl("delete", "jobs", "--all", "--wait=false")
    assert "stopped: its Job was deleted" in training.error()
    assert training.outcomes() == ["stopped"]
    namespace.assert_empty()


def test_timeout_ends_a_run_whatever_its_budgets(namespace):
    training = Training.on(namespace, timeout="5s", max_restarts=5).start()
    assert "did not finish within timeout" in training.error()
    assert training.outcomes() == ["failed"]
    namespace.assert_empty()
