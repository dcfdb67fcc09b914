"""Creates and removes one set of workers."""

from __future__ import annotations

import contextlib
import logging
import secrets
import threading
import time
from concurrent.futures import Executor

from tfx_k8s_trainer._backends import Emit
from tfx_k8s_trainer._backends.kubernetes import labels, status
from tfx_k8s_trainer._backends.kubernetes.api import Api, ApiError, Object
from tfx_k8s_trainer._backends.kubernetes.lease import Renewer, expiry
from tfx_k8s_trainer._backends.kubernetes.manifests import LeaseTerms, Manifests, owned_by
from tfx_k8s_trainer._backends.kubernetes.pod import Placement
from tfx_k8s_trainer._backends.kubernetes.tracker import Tracker, refusal
from tfx_k8s_trainer._config import values
from tfx_k8s_trainer._config.pods import merge
from tfx_k8s_trainer._errors import TrainingError
from tfx_k8s_trainer._plan import Plan

_log = logging.getLogger(__name__)
NODE_LOSS_SECONDS = 90.0  # longer than Kubernetes takes to mark a silent node unreachable
_HURRIED_GRACE = 4
_FINAL_PATIENCE = 10.0


class KubernetesLaunch:
    def __init__(self, plan: Plan, placement: Placement, api: Api, threads: Executor, name: str, emit: Emit) -> None:
        self.name, self._plan, self._api, self._threads, self._emit = name, plan, api, threads, emit
        self._manifests, self._lease = Manifests(plan, placement, name), LeaseTerms(plan)
        self.grace_seconds, self._is_queued = self._manifests.grace_seconds, placement.is_queued
        self._patience = max(values.seconds(plan.args.startup_timeout), self._lease.ahead)  # with the API server
        self._selector = labels.selector(plan.name, name)
        self._tracker = Tracker(api, self._manifests.prefix, self._selector, emit, self._lease.kept_after_finish)
        self._renewer = Renewer(api, self._tracker, self._lease)

    def start(self, pause: float) -> None:
        try:
            self._create_all(pause)
        except ApiError as error:
            if error.is_transient:
                raise TrainingError(f"Cannot create the workers: the Kubernetes API is away ({error}).") from None
            if error.status == 404 and self._tracker.jobs:
                self._tracker.note_job_missing({})
            else:
                self._emit(refusal(str(error)))

    def _create_all(self, pause: float) -> None:
        """Jobs come first, to own the rest, and make no pods until their names are in DNS.

        A queue decides by itself when pods are made, so there they wait for the Secret, and there is no pause.
        """
        self._tracker.start()
        self._renewer.start()
        wanted = self._manifests.jobs()
        held = wanted if self._is_queued else [{**job, "spec": {**job["spec"], "parallelism": 0}} for job in wanted]
        if self._is_queued:
            self._tracker.await_events(5)
        jobs = [self._create_job(job) for job in held]
        rest = [("services", owned_by(jobs[0], service)) for service in self._manifests.services()]
        secret = owned_by(jobs[0], self._manifests.secret(secrets.token_hex(16)))
        list(
            self._threads.map(
                lambda pair: self._create(*pair), rest if self._is_queued else [("secrets", secret), *rest]
            )
        )
        if self._is_queued:
            self._create("secrets", secret)
            return
        self._tracker.await_events(5)
        self._tracker.wait_until(lambda: self._tracker.withdrawn, pause)
        for job in wanted:
            path, release = self._api.path("jobs", job["metadata"]["name"]), {"parallelism": job["spec"]["parallelism"]}
            self._api.request("PATCH", path, {"spec": release}, patience=self._patience)

    def _create_job(self, manifest: Object) -> Object:
        job = self._create("jobs", merge(manifest, {"metadata": expiry(self._api.now(), self._lease.ahead)}))
        if job is None:
            found = self._api.list("jobs", f"{labels.POOL}={manifest['metadata']['name']}", self._patience)
            if not found:
                raise ApiError(409, f"the Job {manifest['metadata']['name']} vanished as it was made")
            job = found[0]
        self._tracker.note_jobs_alive()
        self._tracker.jobs.setdefault(job["metadata"]["name"], job)
        return job

    def _create(self, resource: str, manifest: Object) -> Object | None:
        """None if it exists: the name is this launch's own, so that was a try whose reply got lost."""
        try:
            return self._api.request("POST", self._api.path(resource), manifest, patience=self._patience)
        except ApiError as error:
            if error.status == 409 and "already exists" in str(error):
                return None
            raise

    def carry_over(self, emit: Emit) -> bool:
        """A suspended Job is kept, and so is its place in the queue."""
        tracker = self._tracker
        # The pods' watch may have been quicker than the Job's.
        if not tracker.wait_until(lambda: tracker.was_suspended, 1 if self._is_queued else 0):
            return False
        old = set(tracker.members.values())
        if not tracker.wait_until(lambda: not old & tracker.pods.keys(), self.grace_seconds + 10):
            return False
        states = [job.get("status", {}) for job in tracker.jobs.values()]
        if tracker.withdrawn or any(state.get("failedIndexes") or state.get("completedIndexes") for state in states):
            return False  # the Job would never make those workers again
        self._emit = emit
        tracker.begin_anew(emit)
        return True

    def stop(self, finished: set[int], restarting: bool) -> bool:
        tracker = self._tracker
        patience = self._patience if restarting else _FINAL_PATIENCE + self._plan.size / 10
        if finished:
            tracker.relay.complete.wait(1.5)  # the verdict may have come through storage, ahead of the last lines
        self._renewer.close()
        withdrawn, known = tracker.withdrawn, list(tracker.jobs.values())
        try:
            # Asked apart from deleting, since a delete whose reply was lost also finds nothing the second time.
            if restarting and len(self._api.list("jobs", self._selector, patience)) < len(known):
                tracker.note_job_missing(known[0])
                withdrawn = tracker.withdrawn
            self._api.delete_all("jobs", self._selector, patience=patience)
            if restarting or len(finished) < self._plan.size:
                self._remove_pods(finished, restarting, patience)
            else:
                self._hasten_collection()
        except ApiError as error:
            if restarting:
                raise TrainingError(f"Cannot restart the workers: the Kubernetes API is away ({error}).") from None
            _log.warning("Cannot remove the workers (%s). Kubernetes will, after orphan_timeout.", error)
        finally:
            tracker.close()
        return withdrawn

    def _hasten_collection(self) -> None:
        """The garbage collector would remove these pods too, only more slowly, so a large group is not waited for."""

        def delete() -> None:
            with contextlib.suppress(ApiError):
                self._api.delete_all("pods", self._selector, 0)

        deleting = threading.Thread(target=delete, daemon=True)
        deleting.start()
        deleting.join(0.2)

    def _remove_pods(self, finished: set[int], restarting: bool, patience: float) -> None:
        tracker = self._tracker

        def still_training() -> list[str]:
            pods = tracker.pods.items()
            return [
                name for name, pod in pods if status.worker_index(pod) not in finished and status.may_be_training(pod)
            ]

        if not tracker.wait_until(lambda: not still_training(), 0):
            self._api.delete_all("pods", self._selector, _HURRIED_GRACE, patience)
            deadline = time.monotonic() + (NODE_LOSS_SECONDS if restarting else 0)
            while not tracker.wait_until(lambda: not still_training(), _HURRIED_GRACE + 3):
                if time.monotonic() > deadline:
                    break
                _log.info("Waiting for the old workers to end, or for their node to be marked unreachable.")
        # No rank is left, or it is fenced out. Without this, a pod on a dead node would stay for ever.
        self._api.delete_all("pods", self._selector, 0, patience)
