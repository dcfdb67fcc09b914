"""Keeps the current state of one launch's objects, and turns changes into events."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from tfx_k8s_trainer._backends import Emit
from tfx_k8s_trainer._backends.kubernetes import kueue, status
from tfx_k8s_trainer._backends.kubernetes.api import Api, Object
from tfx_k8s_trainer._backends.kubernetes.preflight import is_over_quota
from tfx_k8s_trainer._backends.kubernetes.streams import LogFollower, Watch
from tfx_k8s_trainer._backends.relay import Relay
from tfx_k8s_trainer._events import ClusterNote, Queued, Refused, Withdrawn


class Tracker:
    def __init__(self, api: Api, prefix: str, selector: str, emit: Emit, collected_after: float) -> None:
        self._api, self._prefix, self._emit, self._collected_after = api, prefix, emit, collected_after
        self._changed = threading.Condition()
        self.jobs: dict[str, Object] = {}
        self.pods: dict[str, Object] = {}
        self.members: dict[int, str] = {}  # the first pod seen for each worker; a resumed Job makes a second
        self.relay = Relay(emit)
        self.was_suspended = False
        self.withdrawn = False
        self.jobs_changed = threading.Event()
        self._seen_alive_at = time.time()
        self._queue_reasons: dict[str, str] = {}  # the latest about the Job, and about its Workload
        self._last_events: dict[str, Object] = {}
        self._log: LogFollower | None = None
        self._watches = [
            Watch(api, "events", None, self._on_event),
            Watch(api, "pods", selector, self._on_pod),
            Watch(api, "jobs", selector, self.on_job),
        ]

    def start(self) -> None:
        for watch in self._watches:
            watch.start()

    def await_events(self, timeout: float) -> None:
        """Only an Event says why a Job makes no pods, so that watch must be on before it tries."""
        self._watches[0].listed.wait(timeout)

    def close(self) -> None:
        for follower in (*self._watches, self._log):
            if follower:
                follower.close()

    def wait_until(self, settled: Callable[[], object], timeout: float) -> bool:
        """`settled` may read this object's fields: nothing changes while it runs."""
        with self._changed:
            return bool(self._changed.wait_for(settled, timeout))

    def begin_anew(self, emit: Emit) -> None:
        """For the next attempt in the same Job."""
        with self._changed:
            if self._log:
                self._log.close()
            self._emit, self.relay, self._log, self.members, self.was_suspended = emit, Relay(emit), None, {}, False
            for job in list(self.jobs.values()):
                self.on_job(job, gone=False)
            for pod in list(self.pods.values()):
                self._on_pod(pod, gone=False)

    def note_jobs_alive(self) -> None:
        self._seen_alive_at = time.time()

    def note_job_missing(self, last_seen: Object) -> None:
        """A Job also vanishes some time after it finishes or its lease runs out, and that is no request to stop."""
        if not status.finished_at(last_seen) and time.time() - self._seen_alive_at < self._collected_after:
            self.withdrawn = True
            self._emit(Withdrawn())

    def on_job(self, job: Object, gone: bool) -> None:
        with self._changed:
            name = job["metadata"]["name"]
            before = self.jobs.get(name, {})
            self.jobs[name] = job
            if gone or "deletionTimestamp" in job["metadata"]:
                self.note_job_missing(job)
                return
            suspended = self._is_suspended()
            self.was_suspended |= suspended and bool(self.members)
            if before.get("spec", {}).get("suspend") and not suspended:
                self._queue_reasons.clear()
            self._emit_queued()
            if job.get("status", {}).get("startTime") != before.get("status", {}).get("startTime"):
                self.jobs_changed.set()
            self._changed.notify_all()

    def _on_pod(self, pod: Object, gone: bool) -> None:
        with self._changed:
            name, worker = pod["metadata"]["name"], status.worker_index(pod)
            if gone:
                self.pods.pop(name, None)
            else:
                self.pods[name] = pod
            is_leaving = gone or "deletionTimestamp" in pod["metadata"]
            if worker not in self.members and not (is_leaving and self._is_suspended()):
                self.members[worker] = name
            if self.members.get(worker) == name:
                self._emit(status.of_pod(pod, self._last_events.get(name), gone))
                if worker == 0 and not self._log and status.has_started(pod):
                    self._log = LogFollower(self._api, name, self.relay.take)
                    self._log.start()
            self._changed.notify_all()

    def _is_suspended(self) -> bool:
        return any(job["spec"].get("suspend") for job in self.jobs.values())

    def _emit_queued(self) -> None:
        self._emit(Queued(self._is_suspended(), "; ".join(self._queue_reasons.values())))

    def _on_event(self, event: Object, gone: bool) -> None:
        subject = event.get("involvedObject", {})
        name, reason, message = subject.get("name", ""), event.get("reason", ""), event.get("message", "")
        if gone or not name.startswith((self._prefix, kueue.subject_prefix(self._prefix))):
            return
        with self._changed:
            self._emit(ClusterNote(f"{subject.get('kind')} {name}", reason, message))
            if reason == "FailedCreate":
                self._emit(refusal(message))
            elif kueue.explains_waiting(event):
                self._queue_reasons[subject["kind"]] = message
                self._emit_queued()
            elif subject.get("kind") == "Pod":
                self._last_events[name] = event
                if name in self.pods:
                    self._on_pod(self.pods[name], gone=False)


def refusal(message: str) -> Refused:
    """Only a refusal on the merits is final; a webhook that is down, or a time-out, may pass."""
    is_final = any(sign in message for sign in ("forbidden", "is invalid", "denied the request"))
    for_now = is_over_quota(message) or "status unknown for quota" in message or not is_final
    return Refused(message.partition("is forbidden: ")[2] or message, for_now)
