"""Keeps runs that each hold part of the nodes from waiting for each other for ever: the oldest goes first.

`KubernetesLaunch` runs it in a thread. A run that holds some nodes and lacks others annotates its Jobs, and other
drivers read that. A younger run releases its nodes, and keeps the annotation while it waits.
"""

from __future__ import annotations

import threading

from tfx_k8s_trainer._backends.kubernetes import labels, status
from tfx_k8s_trainer._backends.kubernetes.client.api import Api, ApiError, Object
from tfx_k8s_trainer._backends.kubernetes.tracker import Tracker
from tfx_k8s_trainer._debug import swallowed

_LOOK_SECONDS = 0.25
_LONGEST_LOOK_SECONDS = 5.0


def goes_first(own: Object, jobs: list[Object], now: float) -> str | None:
    """The name of the oldest run that waits for the same nodes, if it is older than this one."""

    def age(job: Object) -> tuple[str, str]:
        return job["metadata"]["creationTimestamp"], job["metadata"]["labels"].get(labels.RUN, "")

    def is_rival(job: Object) -> bool:
        notes, ours, theirs = job["metadata"].get("annotations", {}), _selector(own), _selector(job)
        is_attended = now < int(notes.get(labels.ATTENDED_UNTIL, "0")) and not status.makes_no_more_pods(job)
        may_share_nodes = all(ours[key] == theirs[key] for key in ours.keys() & theirs.keys())
        return labels.IN_GANG_QUEUE in notes and is_attended and may_share_nodes and age(job)[1] != age(own)[1]

    oldest = min(map(age, filter(is_rival, jobs)), default=None)
    return oldest[1] if oldest and oldest < age(own) else None


def _selector(job: Object) -> dict[str, str]:
    return dict(job["spec"]["template"]["spec"].get("nodeSelector", {}))


class GangQueue:
    """Runs until `needed` workers of the launch have nodes at the same time."""

    def __init__(self, api: Api, tracker: Tracker, needed: int) -> None:
        self._api, self._tracker, self._needed = api, tracker, needed
        self._ended = threading.Event()
        self._is_in_gang_queue, self._behind = False, ""

    def close(self) -> None:
        self._ended.set()

    def run(self) -> None:
        pause = _LOOK_SECONDS
        while not self._ended.wait(pause):
            with swallowed(ApiError):
                self._look()
            pause = min(pause * 1.02, _LONGEST_LOOK_SECONDS)  # a wait of hours is not worth four requests a second

    def _look(self) -> None:
        placed, unplaced = self._tracker.count_placed()
        if placed >= self._needed and not self._behind:
            self._declare(False, "")
            self.close()
        elif unplaced or self._behind:
            own = min(self._tracker.jobs.values(), key=lambda job: job["metadata"]["creationTimestamp"])
            behind = goes_first(own, self._api.list("jobs", labels.selector()), self._api.now()) or ""
            self._declare(self._is_in_gang_queue or bool(placed or behind), behind)

    def _declare(self, is_in_gang_queue: bool, behind: str) -> None:
        if (is_in_gang_queue, behind) == (self._is_in_gang_queue, self._behind):
            return
        jobs = list(self._tracker.jobs.values())
        # A waiting launch drops its count of Jobs, so it is not adopted: the new driver would never resume it.
        notes = {
            labels.IN_GANG_QUEUE: behind if is_in_gang_queue else None,
            labels.JOBS: None if behind else str(len(jobs)),
        }
        for job in jobs:
            change = {
                "metadata": {"annotations": notes},
                "spec": {"parallelism": 0 if behind else job["spec"]["completions"]},
            }
            self._api.request("PATCH", self._api.path("jobs", job["metadata"]["name"]), change)
        self._is_in_gang_queue, self._behind = is_in_gang_queue, behind
