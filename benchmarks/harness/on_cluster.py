"""Times a trial on the test cluster, with our runner or a peer's, and empties the namespace for the next."""

import threading
import time
from collections.abc import Callable

from benchmarks.harness.api import Api, events
from benchmarks.harness.session import Figures
from benchmarks.harness.trial import Trial
from dev.cluster.client import Namespace
from dev.cluster.local import LocalCluster
from dev.cluster.waiting import wait_for

Runner = Callable[[Trial, Namespace], tuple[float, float]]


def timeline(cluster: LocalCluster, namespace: Namespace, runner: Runner, trial: Trial) -> Figures:
    seen: Figures = {}
    watch = Api(cluster.state).watch_pods(namespace.name)

    def note_first_pod() -> None:  # an object's own timestamps are whole seconds
        with watch:
            next(events(watch))
            seen["first pod created"] = time.time()

    threading.Thread(target=note_first_pod, daemon=True).start()
    called, returned = runner(trial, namespace)
    _clear(namespace, trial.workers)
    return trial.timeline(called, returned, seen)


def _clear(namespace: Namespace, workers: int) -> None:
    kinds = "jobs,pods,services"
    namespace.kubectl("delete", kinds, "--all", "--wait=false", "--ignore-not-found")
    wait_for(lambda: not namespace.kubectl("get", kinds, "--output=name"), "an empty namespace", timeout=300)
    time.sleep(1.5 + workers / 6)  # kubelets take sandboxes down after the pods have left the API
