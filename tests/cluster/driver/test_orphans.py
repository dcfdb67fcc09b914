"""The driver is interrupted, killed or run again, with its workers on real pods."""

import os
import signal

import pytest

from tests.support import cli
from tests.support.training import TIMEOUT_SECONDS, Training
from tests.support.waiting import wait_for


def uids(namespace):
    return {pod["metadata"]["uid"] for pod in namespace.get("pods") if "deletionTimestamp" not in pod["metadata"]}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_an_interrupt_removes_everything_and_is_a_failed_execution(namespace, number):
    training = Training.on(namespace)
    driver = training.spawn()
    training.started(0), training.started(1)
    os.kill(driver.pid, number)
    driver.join(TIMEOUT_SECONDS)
    assert f"TrainingError: Training was stopped by {number.name}" in (training.control / "error").read_text()
    training.assert_failed()
    assert training.record()["status"] == "stopped"
    namespace.assert_empty()


def test_the_lease_is_renewed_while_the_driver_lives_and_ends_the_job_after_sigkill(namespace):
    training = Training.on(namespace, orphan_timeout="8s")
    driver = training.spawn()
    training.started(0), training.started(1)

    def deadline():
        return namespace.get("jobs")[0]["spec"]["activeDeadlineSeconds"]

    wait_for(lambda: deadline() >= 26, "the Job to outlive its first deadline of 12 s")
    assert training.outcomes() == [None]
    driver.kill()
    namespace.assert_empty(120)
    assert training.artifacts("Model") == []


def test_after_kill_9_the_group_recovers_alone_and_the_next_driver_adopts_its_pods(namespace, monkeypatch, caplog):
    cli.hold_only_the_role(namespace, monkeypatch)
    training = Training.on(namespace, max_restarts=1, orphan_timeout="3d")
    training.is_new_each_time = True
    driver = training.spawn()
    training.started(0), training.started(1)
    before = uids(namespace)
    assert [run["attached"] for run in cli.data("list")] == [True]
    driver.kill()
    driver.join()
    rank = training.order(1, "raise ValueError('with nobody attached')").started(1, attempt=2)
    wait_for(
        lambda: [
            run["step"] for run in cli.data("list") if not run["attached"] and run["attempt"] == 2 and run["step"]
        ],
        "list",
    )
    reached = training.step()
    training.start()
    wait_for(lambda: "Adopting" in caplog.text, "the adoption", TIMEOUT_SECONDS)
    assert uids(namespace) == before
    training.finish().result()
    assert (training.saved()["attempt"], training.saved()["step"] >= reached) == (rank["attempt"], True)
    assert training.outcomes() == ["crashed", "succeeded"]
    namespace.assert_empty()


def test_a_pipeline_run_after_training_has_ended_only_publishes(namespace, caplog):
    training = Training.on(namespace)
    training.is_new_each_time = True
    driver = training.spawn()
    training.started(0), training.started(1)
    driver.kill()
    driver.join()
    training.finish()
    wait_for((training.run_dir / "group" / "result.json").exists, "the result")
    training.run()
    assert "has already trained" in caplog.text
    assert (training.saved()["attempt"], training.outcomes()) == (1, ["succeeded"])
    assert training.properties()["metric.loss"] > 0
    namespace.assert_empty()


def test_a_pipeline_run_leaves_alone_one_that_still_lives(namespace, caplog):
    training = Training.on(namespace, num_workers=1)
    training.is_new_each_time = True
    driver = training.spawn()
    training.started(0)
    before = uids(namespace)
    training.start()
    wait_for(lambda: len(uids(namespace)) == 2, "a second group", TIMEOUT_SECONDS)
    assert before < uids(namespace)
    assert "Leaving it alone" in caplog.text
    training.finish()
    driver.join(TIMEOUT_SECONDS)
    wait_for(lambda: not training.is_running(), "the second run", TIMEOUT_SECONDS)
    assert (driver.exitcode, len(training.artifacts("Model"))) == (0, 2)
    namespace.assert_empty()


def test_other_placement_replaces_the_live_workers_and_resumes_from_their_checkpoint(namespace):
    training = Training.on(namespace)
    driver = training.spawn()
    training.started(0), training.started(1)
    before = uids(namespace)
    driver.kill()
    driver.join()
    training.args["memory_per_worker"] = "300Mi"
    assert training.start().started(0, attempt=2)["first_step"] > 0
    assert not before & uids(namespace)
    training.finish().result()
    assert training.outcomes() == ["preempted", "succeeded"]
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
