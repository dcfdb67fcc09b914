"""Works out when each worker was queued, starting and training in an attempt, for the run recorder."""

from __future__ import annotations

import time

from tfx_k8s_trainer._backends.events import PodStatus
from tfx_k8s_trainer._backends.plan import Plan
from tfx_k8s_trainer._driver.launch_state import LaunchState
from tfx_k8s_trainer._history.run_record import AttemptRecord, Span, WorkerRecord
from tfx_k8s_trainer._protocol.causes import Failure


class TimelineRecorder:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._placed_at: dict[str, float] = {}  # by pod

    def note(self, status: PodStatus) -> None:
        if status.node or status.phase != "pending":
            self._placed_at.setdefault(status.pod, time.time())

    def lay_out(self, entry: AttemptRecord, state: LaunchState | None, failure: Failure | None) -> None:
        """A worker is queued until it has a node, starting until the attempt trains, and then training if a member."""
        end, members = entry.ended or time.time(), set(entry.members)
        earlier, entry.workers = {worker.index: worker for worker in entry.workers}, []
        for index in range(self._plan.size):
            worker, is_lost = earlier.get(index) or WorkerRecord(index=index), failure and failure.worker == index
            pod = state.current.get(index) if state else None
            if state and failure and is_lost:
                pod = state.pods.get(failure.pod, pod)
            if pod and self._plan.args.backend != "local":
                worker.pod, worker.node = pod.status.pod, pod.status.node
            trains = entry.training_since if entry.training_since and index in members else end
            placed = self._placed_at.get(pod.status.pod, end) if pod else end
            if index in members and placed > trains:  # before this driver came
                placed = next((span.end for span in worker.spans[:-1] if span.state == "queued"), entry.started)
            placed = min(max(placed, entry.started), trains)
            spans = [
                Span(state="queued", start=entry.started, end=placed),
                Span(state="starting", start=placed, end=trains),
                Span(state="training", start=trains, end=end),
            ]
            worker.spans = [span for span in spans if span.end > span.start]
            worker.spans += [Span(state="lost", start=end, end=end)] if is_lost else []
            entry.workers.append(worker)
