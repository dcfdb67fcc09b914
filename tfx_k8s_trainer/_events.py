"""What a backend tells the supervisor. Each event states how things are now, so a repeated one does no harm."""

from __future__ import annotations

import dataclasses
from typing import Literal

from tfx_k8s_trainer._pod.failure import Failure
from tfx_k8s_trainer._pod.snapshot import Snapshot


@dataclasses.dataclass(frozen=True)
class WorkerStatus:
    index: int
    phase: Literal["pending", "running", "exited", "lost"]
    pod: str = ""
    node: str = ""
    reason: str = ""  # why it is pending, or how it was lost
    trouble: Literal["hopeless", "doubtful"] | None = None  # of a pending worker
    cure: str = ""
    failure: Failure | None = None  # of a worker that exited without telling the hub
    unreachable: bool = False
    image_digest: str = ""


@dataclasses.dataclass(frozen=True)
class Queued:
    waiting: bool
    reason: str = ""  # in the queue's words


@dataclasses.dataclass(frozen=True)
class Refused:
    """The cluster will not make some of the workers."""

    message: str
    for_now: bool  # it may pass: a full quota, or a webhook that is down


@dataclasses.dataclass(frozen=True)
class Withdrawn:
    """Somebody deleted the job."""


@dataclasses.dataclass(frozen=True)
class ClusterNote:
    """A Kubernetes event, for the record."""

    subject: str
    reason: str
    message: str


Event = WorkerStatus | Snapshot | Queued | Refused | Withdrawn | ClusterNote
