"""Reads the status of pods and Jobs. Pure."""

from __future__ import annotations

import dataclasses
import datetime as dt
import re

from tfx_k8s_trainer._backends import relay
from tfx_k8s_trainer._backends.kubernetes import gcs_fuse, labels
from tfx_k8s_trainer._backends.kubernetes.api import Object
from tfx_k8s_trainer._config.pods import CONTAINER
from tfx_k8s_trainer._events import WorkerStatus
from tfx_k8s_trainer._pod.failure import Failure

_IMAGE_CURE = "Check image, and imagePullSecrets in pod_template."
_REFERENCE_CURE = "Create it, or correct env, volumes or pod_template."
_TROUBLES = {
    "InvalidImageName": _IMAGE_CURE,
    "ErrImageNeverPull": _IMAGE_CURE,
    "ErrImagePull": _IMAGE_CURE,
    "ImagePullBackOff": _IMAGE_CURE,
    "CreateContainerConfigError": _REFERENCE_CURE,
    "CreateContainerError": "Check image and pod_template.",
    "CrashLoopBackOff": "Check the sidecars in pod_template.",
}
_MISSING_SOURCE = re.compile(r'(secret|configmap) ".*" not found|non-existent|type check failed')
_HOPELESS = re.compile(r"^(InvalidImageName|ErrImageNeverPull)|manifest unknown|code = NotFound|runAsNonRoot")


def worker_index(pod: Object) -> int:
    annotations = pod["metadata"]["annotations"]
    return int(annotations[labels.FIRST_WORKER]) + int(annotations[labels.INDEX])


def condition(item: Object, kind: str) -> Object:
    return next((each for each in item.get("status", {}).get("conditions") or [] if each["type"] == kind), {})


def container_state(pod: Object) -> Object:
    """Holds one of "waiting", "running" and "terminated", or nothing yet."""
    state: Object = _container(pod).get("state", {})
    return state


def seconds_of(timestamp: str) -> float:
    return dt.datetime.strptime(timestamp, "%Y-%m-%dT%H:%M:%S%z").timestamp()


def finished_at(job: Object) -> float | None:
    ends = (condition(job, kind) for kind in ("Complete", "Failed"))
    return next((seconds_of(end["lastTransitionTime"]) for end in ends if end.get("status") == "True"), None)


def has_started(pod: Object) -> bool:
    return bool({"running", "terminated"} & container_state(pod).keys())


def is_unreachable(pod: Object) -> bool:
    """The node controller clears Ready alone; a kubelet would clear ContainersReady with it."""
    ready = condition(pod, "Ready")
    is_gated = ready.get("reason") == "ReadinessGatesNotReady"
    return ready.get("status") == "False" and condition(pod, "ContainersReady").get("status") == "True" and not is_gated


def may_be_training(pod: Object) -> bool:
    return "running" in container_state(pod) and not is_unreachable(pod)


def of_pod(pod: Object, last_event: Object | None = None, gone: bool = False) -> WorkerStatus:
    base = WorkerStatus(
        index=worker_index(pod),
        phase="running",
        pod=pod["metadata"]["name"],
        node=pod["spec"].get("nodeName", ""),
        unreachable=is_unreachable(pod),
        image_digest=_container(pod).get("imageID", "").rpartition("@")[2],
    )
    state, status = container_state(pod), pod.get("status", {})
    disruption = condition(pod, "DisruptionTarget")
    if disruption.get("status") == "True":
        how = f"was evicted ({disruption.get('reason')}: {disruption.get('message', '').strip()})"
        return dataclasses.replace(base, phase="lost", reason=how)
    if gone or "deletionTimestamp" in pod["metadata"]:
        return dataclasses.replace(base, phase="lost", reason="lost its pod, which was deleted")
    if status.get("phase") == "Failed" and status.get("reason"):
        how = f"was ended by its node ({status['reason']}: {status.get('message', '').strip()})"
        if status["reason"] == "Evicted" and "exceeds" in how:  # its own storage limit: it would happen again
            failure = Failure("exit", base.index, None, how, cure="Raise that limit: shm_size, or in pod_template.")
            return dataclasses.replace(base, phase="exited", failure=failure)
        return dataclasses.replace(base, phase="lost", reason=how)
    if "terminated" in state:
        return dataclasses.replace(base, phase="exited", failure=_explain_end(base.index, state["terminated"]))
    if status.get("phase") == "Failed":
        return dataclasses.replace(base, phase="exited", failure=_explain_failed_init(base.index, status))
    return base if "running" in state else _pending(base, pod, last_event or {})


def _container(pod: Object) -> Object:
    statuses = pod.get("status", {}).get("containerStatuses") or []
    return next((each for each in statuses if each["name"] == CONTAINER), {})


def _explain_end(worker: int, end: Object) -> Failure | None:
    reason, message = end.get("reason"), end.get("message", "")
    if reason == "OOMKilled":
        return Failure("memory", worker, None, "ran out of memory")
    if reason in ("StartError", "ContainerCannotRun"):
        cure = "The image needs python3, version 3.9 or newer, on its PATH." if "python3" in message else ""
        return Failure("setup", worker, None, f"cannot start: {message}", cure=cure)
    if reason in ("Unknown", "ContainerStatusUnknown"):
        return Failure("lost", worker, None, "vanished from its node, which may have restarted")
    return relay.explain_exit(worker, end["exitCode"], message)


def _explain_failed_init(worker: int, status: Object) -> Failure:
    for container in status.get("initContainerStatuses") or []:
        end = container["state"].get("terminated", {})
        if end.get("exitCode"):
            summary = f"cannot start: its init container {container['name']} exited with code {end['exitCode']}"
            return Failure("exit", worker, None, summary, end.get("message", ""), "Check it in pod_template.")
    return Failure("lost", worker, None, "failed before it started")


def _pending(base: WorkerStatus, pod: Object, event: Object) -> WorkerStatus:
    pending, status = dataclasses.replace(base, phase="pending"), pod.get("status", {})
    scheduled = condition(pod, "PodScheduled")
    if scheduled.get("status") == "False":
        return dataclasses.replace(pending, reason=scheduled.get("message") or scheduled.get("reason", ""))
    said = event.get("message", "").replace(base.pod, "the pod")
    if event.get("reason") == "Pulling":  # while it pulls again, the kubelet still shows the last error
        return dataclasses.replace(pending, reason=said)
    for container in (*(status.get("initContainerStatuses") or []), *(status.get("containerStatuses") or [])):
        waiting = container["state"].get("waiting", {})
        if waiting.get("reason") in _TROUBLES:
            reason = f"{waiting['reason']}: {waiting.get('message', '')}"
            trouble = "hopeless" if _HOPELESS.search(reason) else "doubtful"
            return dataclasses.replace(pending, reason=reason, trouble=trouble, cure=_TROUBLES[waiting["reason"]])  # type: ignore[arg-type]
    if event.get("type") != "Warning" or event.get("reason") == "FailedScheduling":
        return pending
    if event.get("reason") == "FailedMount" and gcs_fuse.NO_SIDECAR in said:
        return dataclasses.replace(pending, reason=said, trouble="hopeless", cure=gcs_fuse.CURE)
    if event.get("reason") == "FailedMount" and _MISSING_SOURCE.search(said):
        return dataclasses.replace(pending, reason=said, trouble="doubtful", cure=_REFERENCE_CURE)
    return dataclasses.replace(pending, reason=said)
