"""Ends of a pod that the test cluster cannot produce: it has cgroup v1, and its nodes never run short."""

import pytest

from tfx_k8s_trainer._backends.kubernetes import labels, status


def pod(state=None, **fields):
    metadata = {"name": "taxi-1", "annotations": {labels.FIRST_WORKER: "4", labels.INDEX: "1"}}
    containers = [{"name": "sidecar", "state": {"running": {}}}, {"name": "worker", "state": state or {}}]
    return {"metadata": metadata, "spec": {}, "status": {"containerStatuses": containers, **fields}}


def terminated(code, reason="Error", message=""):
    return {"terminated": {"exitCode": code, "reason": reason, "message": message}}


@pytest.mark.parametrize(
    ("ended", "phase", "kind"),
    [
        (pod(terminated(137, "OOMKilled")), "exited", "memory"),
        (pod(terminated(137)), "exited", "signal"),
        (pod(terminated(255, "Unknown")), "exited", "lost"),
        (pod(terminated(137), conditions=[{"type": "DisruptionTarget", "status": "True"}]), "lost", None),
        (pod(phase="Failed", reason="UnexpectedAdmissionError"), "lost", None),
        (pod(phase="Failed", reason="Evicted", message="Usage of EmptyDir volume exceeds the limit"), "exited", "exit"),
    ],
)
def test_an_end_is_told_by_its_reason_and_not_by_its_exit_code(ended, phase, kind):
    worker = status.of_pod(ended)
    assert (worker.index, worker.phase, worker.failure and worker.failure.kind) == (5, phase, kind)


def test_a_claim_on_a_bucket_without_its_sidecar_is_hopeless_and_gets_the_annotation_as_cure():
    message = "MountVolume.SetUp failed: code = FailedPrecondition desc = failed to find the sidecar container in Pod"
    worker = status.of_pod(pod(), {"type": "Warning", "reason": "FailedMount", "message": message})
    assert worker.trouble == "hopeless"
    assert '"gke-gcsfuse/volumes": "true"' in worker.cure


def test_the_last_output_of_a_dead_agent_is_shown_without_snapshots():
    output = 'null,"metrics":[]}\n[state] {"launch":\nWorkers need Python 3.9 or newer'
    failure = status.of_pod(pod(terminated(1, message=output))).failure
    assert failure.detail == "Its last output:\nWorkers need Python 3.9 or newer"
