"""The Kubernetes backend."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from tfx_k8s_trainer._backends import Emit
from tfx_k8s_trainer._backends.kubernetes import labels, pod, status
from tfx_k8s_trainer._backends.kubernetes.api import CONNECTIONS, Api, ApiError
from tfx_k8s_trainer._backends.kubernetes.launch import NODE_LOSS_SECONDS, KubernetesLaunch
from tfx_k8s_trainer._backends.kubernetes.preflight import Preflight
from tfx_k8s_trainer._errors import TrainingError
from tfx_k8s_trainer._plan import Plan

_log = logging.getLogger(__name__)
_PATIENCE = 60.0


class KubernetesBackend:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._api = Api(namespace=plan.args.namespace)
        self._threads = ThreadPoolExecutor(CONNECTIONS, thread_name_prefix="tfx-k8s-trainer")

    def prepare(self, warn: Callable[[str], None]) -> tuple[str, str]:
        preflight = Preflight(self._plan, self._api, self._threads, warn)
        self._placement = preflight.run()
        return self._api.namespace, pod.worker_container(preflight.admitted[0]["spec"])["image"]

    def evict_earlier_run(self) -> None:
        try:
            self._evict(labels.selector(self._plan.name))
        except ApiError as error:
            raise TrainingError(f"Cannot look for an earlier job of {self._plan.name}: {error}") from None

    def _evict(self, selector: str) -> None:
        """Its pods get their whole grace period, so that they can leave a checkpoint to resume from."""
        api = self._api
        if not any(list(self._threads.map(lambda resource: api.list(resource, selector, _PATIENCE), ["jobs", "pods"]))):
            return
        started = told_at = time.monotonic()
        _log.info("Replacing an earlier job of this step.")
        api.delete_all("jobs", selector, patience=_PATIENCE)
        while training := [each for each in api.list("pods", selector, _PATIENCE) if status.may_be_training(each)]:
            grace = max(each["spec"]["terminationGracePeriodSeconds"] for each in training)
            if time.monotonic() - started > grace + NODE_LOSS_SECONDS:
                break
            if time.monotonic() - told_at > 15:
                told_at = time.monotonic()
                _log.info("Waiting for %d of its workers to end.", len(training))
            time.sleep(1)
        api.delete_all("pods", selector, 0, _PATIENCE)

    def new_launch(self, name: str, emit: Emit) -> KubernetesLaunch:
        return KubernetesLaunch(self._plan, self._placement, self._api, self._threads, name, emit)

    def close(self) -> None:
        self._api.close()
        self._threads.shutdown(wait=False, cancel_futures=True)
