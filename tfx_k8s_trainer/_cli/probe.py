"""Runs one worker's pod, less its accelerators, with probe_main.py in place of the agent."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import io
import json
import math
import os
import queue
import secrets
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path

from tfx_k8s_trainer import _storage
from tfx_k8s_trainer._backends import archive
from tfx_k8s_trainer._backends.kubernetes import labels, lease, pod, status
from tfx_k8s_trainer._backends.kubernetes.api import Api, ApiError, Object
from tfx_k8s_trainer._backends.kubernetes.manifests import Manifests, owned_by
from tfx_k8s_trainer._backends.kubernetes.pod import Placement
from tfx_k8s_trainer._backends.kubernetes.preflight import is_mounted
from tfx_k8s_trainer._backends.kubernetes.tracker import Tracker, refusal
from tfx_k8s_trainer._cli import draft
from tfx_k8s_trainer._cli.findings import Finding
from tfx_k8s_trainer._cli.options import note
from tfx_k8s_trainer._config import values
from tfx_k8s_trainer._config.args import TrainingArgs
from tfx_k8s_trainer._config.pods import merge
from tfx_k8s_trainer._errors import ConfigError
from tfx_k8s_trainer._events import Event, Refused, Withdrawn, WorkerStatus
from tfx_k8s_trainer._plan import Plan
from tfx_k8s_trainer._pod import briefing
from tfx_k8s_trainer._pod.layout import RunFolder, Ticket

CHECKS = ("probe", "image", "framework", "storage")
_LAUNCH = "probe"
_KEPT_SECONDS = 5
_UNSCHEDULABLE_SECONDS = 8.0  # a claim that is being bound holds a pod up for a moment
_PROGRESS_SECONDS = 15.0
_MODEST = {"cpus_per_worker": "1", "memory_per_worker": "2Gi"}


def _one_worker(args: TrainingArgs, modest: bool) -> TrainingArgs:
    changes: Object = {"num_workers": 1, "num_ps": 0, "num_gpus_per_worker": 0, "tpu": None, "queue": None}
    if modest:
        given = {field: str(getattr(args, field)) for field in _MODEST if getattr(args, field)}
        changes |= {field: min(amount, _MODEST[field], key=values.quantity) for field, amount in given.items()}
    return args.model_copy(update=changes)


def _without_devices(spec: Object) -> None:
    """pod_template may ask for them too."""
    spec.pop("resourceClaims", None)
    for container in (*spec["containers"], *spec.get("initContainers", [])):
        resources = container.get("resources", {})
        resources.pop("claims", None)
        for side, amounts in resources.items():
            resources[side] = {name: amount for name, amount in amounts.items() if "/" not in name}


def _archive() -> str:
    content = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(archive.build())) as agent, zipfile.ZipFile(content, "w") as probe:
        main = Path(__file__).with_name("probe_main.py").read_bytes()
        for entry in agent.infolist():
            probe.writestr(entry, main if entry.filename == "__main__.py" else agent.read(entry))
    return base64.b64encode(content.getvalue()).decode()


class Probe:
    """Its Job has a deadline and a TTL, so it goes even if this process is killed."""

    def __init__(
        self, plan: Plan, placement: Placement, api: Api, seconds: float, *, autoscaling: bool, full_size: bool
    ) -> None:
        """Nodes without accelerators are often far smaller, so a worker that has some is never probed at full size."""
        self._api, self._seconds, self._autoscaling = api, seconds, autoscaling
        self._has_accelerators = bool(plan.args.num_gpus_per_worker or plan.args.tpu)
        name, root = f"doctor-{secrets.token_hex(4)}", draft.root_of(plan)
        worker = pod.worker_container(pod.template(plan, placement, plan.pools[0], _LAUNCH)["spec"])
        seen = _part_seen_here(root, [mount["mountPath"] for mount in worker["volumeMounts"]]) if root else None
        self._is_shared = bool(seen)
        facts = {"image": worker["image"], "has_root": bool(root), "has_ticket": self._is_shared}
        self._plan = dataclasses.replace(
            plan,
            name=name,
            args=_one_worker(plan.args, modest=self._has_accelerators or not full_size),
            run_dir=_storage.join(seen or root, f".{name}") if root else "",
            task=plan.task._replace(fn_args=facts),
        )
        self._manifests, self._selector = Manifests(self._plan, placement, _LAUNCH), labels.selector(name)

    def run(self) -> list[Finding]:
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        tracker = Tracker(self._api, self._manifests.prefix, self._selector, events.put, math.inf)
        with self._ticket() as unwritable:
            try:
                tracker.start()
                tracker.await_events(5)
                give_up_at = time.monotonic() + self._seconds
                self._create()
                return self._await_findings(tracker, events, give_up_at) + unwritable
            except ApiError as error:
                if error.is_transient:
                    raise
                return [_refused(refusal(str(error)))]
            finally:
                tracker.close()
                with contextlib.suppress(ApiError):
                    self._api.delete_all("jobs", self._selector)
                    self._api.delete_all("pods", self._selector, grace=0)

    @contextlib.contextmanager
    def _ticket(self) -> Iterator[list[Finding]]:
        """Written as the executor would, for the pod to read."""
        if not self._is_shared:
            yield []
            return
        folder, problems = self._plan.run_dir, []
        try:
            _storage.make_folder(folder, 0o777)
            RunFolder(folder).write_ticket(Ticket(_LAUNCH, 1))
        except (OSError, ConfigError) as error:
            problem = f"This machine cannot write to the pipeline root ({error}). Get access to it, or choose another."
            problems.append(Finding("storage", "failed", problem))
        try:
            yield problems
        finally:
            with contextlib.suppress(OSError, ConfigError):
                _storage.remove(folder)

    def _create(self) -> None:
        api, (job,), seconds = self._api, self._manifests.jobs(), math.ceil(self._seconds)
        _without_devices(job["spec"]["template"]["spec"])
        spec = {
            "activeDeadlineSeconds": seconds + 2,
            "ttlSecondsAfterFinished": _KEPT_SECONDS,
            "template": {"spec": {"terminationGracePeriodSeconds": 1}},
        }
        job = merge(job, {"metadata": lease.expiry(api.now(), seconds + 2), "spec": spec})
        secret = self._manifests.secret(token="")
        secret["data"][briefing.ARCHIVE_FILE] = _archive()
        created = api.request("POST", api.path("jobs"), job)
        api.request("POST", api.path("secrets"), owned_by(created, secret))

    def _await_findings(self, tracker: Tracker, events: queue.SimpleQueue[Event], give_up_at: float) -> list[Finding]:
        worker, told_at, unplaced_since = WorkerStatus(0, "pending"), time.monotonic(), math.inf
        while (now := time.monotonic()) < give_up_at:
            try:
                event = events.get(timeout=0.25)
            except queue.Empty:
                event = None
            if isinstance(event, Refused):
                return [_refused(event)]
            if isinstance(event, Withdrawn):
                return [Finding("probe", "failed", "Somebody deleted its Job. Try again.")]
            worker = event if isinstance(event, WorkerStatus) else worker
            lacks_our_secret = f'"{self._manifests.prefix}" not found' in worker.reason  # it is made just after the Job
            if (worker.trouble and not lacks_our_secret) or worker.phase in ("exited", "lost"):
                return self._judge(worker, tracker.pods.get(worker.pod, {}))
            unplaced_since = min(unplaced_since, now) if worker.reason and not worker.node else math.inf
            if now - unplaced_since > _UNSCHEDULABLE_SECONDS and not self._autoscaling:
                return [self._unplaced(worker.reason)]
            if now - told_at > _PROGRESS_SECONDS:
                told_at = now
                note(f"Waiting for the probe pod: {worker.reason or worker.phase}")
        problem = f"No result after {self._seconds:g} s ({worker.reason or worker.phase})."
        return [Finding("probe", "failed", f"{problem} Raise --timeout if it only needs longer.")]

    def _unplaced(self, reason: str) -> Finding:
        problem = f"No node takes the pod: {reason.partition(' preemption: ')[0].rstrip('.')}."
        if self._has_accelerators:
            return Finding("probe", "warning", f"{problem} A worker, which may use accelerator nodes, could still fit.")
        cure = "Ask for less or correct pod_template; if an autoscaler will add a node, say --autoscaling."
        return Finding("probe", "failed", f"{problem} {cure}")

    def _judge(self, worker: WorkerStatus, pod_now: Object) -> list[Finding]:
        placed = Finding("probe", "ok", f"One pod, without accelerators, was placed on node {worker.node}.")
        if worker.phase == "lost":
            return [Finding("probe", "failed", f"It {worker.reason}. Try again.")]
        if worker.trouble:
            problem = f"{worker.reason.rstrip('.')}. {worker.cure}"
            is_image = "Image" in worker.reason.partition(":")[0]
            return [placed, Finding("image", "failed", problem)] if is_image else [Finding("probe", "failed", problem)]
        if failure := worker.failure:
            cure = failure.cure or ("Raise memory_per_worker." if failure.kind == "memory" else "Check the image.")
            problem = "\n".join(filter(None, [f"The pod {failure.summary}.", failure.detail, cure]))
            return [placed, Finding("image" if failure.kind == "setup" else "probe", "failed", problem)]
        try:
            found = [Finding(*each) for each in json.loads(status.container_state(pod_now)["terminated"]["message"])]
        except (KeyError, ValueError, TypeError):
            return [Finding("probe", "failed", "The pod ended without a result. Leave command out of pod_template.")]
        return [placed, *found]


def _refused(refused: Refused) -> Finding:
    if refused.for_now:
        return Finding("probe", "warning", f"It cannot be created now: {refused.message}. Try again later.")
    return Finding("probe", "failed", f"The cluster refuses it: {refused.message}. Correct that, or say --no-probe.")


def _part_seen_here(root: str, mounts: list[str]) -> str | None:
    """The deepest folder of the root that exists on this machine and that workers mount. The root may be new."""
    if _storage.is_uri(root):
        return root
    existing = next(str(folder) for folder in (Path(root), *Path(root).parents) if os.path.isdir(folder))
    return existing if is_mounted(existing, mounts) else None
