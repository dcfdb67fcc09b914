"""The test plays Kueue's part: it flips spec.suspend."""

import json
import time

from tests.support import pods
from tests.support.training import Training
from tests.support.waiting import wait_for


def submit(namespace, **args):
    training = Training(namespace.root, {**namespace.args, "num_workers": 2, "queue": "team", **args}).start()
    (job,) = wait_for(lambda: namespace.get("jobs"), "the Job", 120)
    return training, job


def suspend(namespace, job, suspended):
    namespace.kubectl("patch", "job", pods.name_of(job), f"--patch={json.dumps({'spec': {'suspend': suspended}})}")


def test_held_admitted_suspended_and_admitted_again_gives_one_model(namespace, caplog):
    training, job = submit(namespace, orphan_timeout=10)
    assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "team"
    assert (job["spec"]["suspend"], job["spec"]["parallelism"]) == (True, 2)
    wait_for(lambda: "until the queue team admits it" in caplog.text, "the wait to be explained")
    assert "has no LocalQueue team" in caplog.text
    assert namespace.get("pods") == []
    suspend(namespace, job, False)
    training.started(0), training.started(1)
    suspend(namespace, job, True)
    wait_for(lambda: len(training.outcomes()) == 2, "the suspension to be taken as a preemption", 120)
    assert [each["metadata"]["uid"] for each in namespace.get("jobs")] == [job["metadata"]["uid"]], "it keeps its place"
    suspend(namespace, job, False)
    assert training.started(0, attempt=2)["first_step"] > 0
    training.finish().result()
    assert training.outcomes() == ["preempted", "succeeded"]
    assert "suspended" in training.record()["attempts"][0]["cause"]
    assert training.saved()["attempt"] == 2
    namespace.assert_empty()


def test_time_in_the_queue_counts_against_no_timeout_or_lease(namespace):
    training, job = submit(namespace, startup_timeout=2, timeout=2, orphan_timeout=2)
    time.sleep(job["spec"]["activeDeadlineSeconds"] + 2)
    assert training.is_running()
    assert namespace.get("jobs")[0]["status"]["conditions"][0]["type"] == "Suspended"
    namespace.kubectl("delete", "job", pods.name_of(job))
    assert "stopped" in training.error()
    namespace.assert_empty()


def test_a_quick_suspend_and_resume_never_mixes_old_and_new_pods(namespace):
    training, job = submit(namespace)
    suspend(namespace, job, False)
    training.started(0), training.started(1)
    training.order(1, "time.sleep(5)")  # the old group is slow to checkpoint
    wait_for(lambda: not (training.control / "order-1").exists(), "rank 1 to be busy")
    suspend(namespace, job, True)
    wait_for(lambda: all("deletionTimestamp" in pod["metadata"] for pod in namespace.get("pods")), "the suspension")
    suspend(namespace, job, False)
    assert training.started(0, attempt=2)["first_step"] == training.started(1, attempt=2)["first_step"] > 0
    training.finish().result()
    assert training.outcomes() == ["preempted", "succeeded"]
    namespace.assert_empty()
