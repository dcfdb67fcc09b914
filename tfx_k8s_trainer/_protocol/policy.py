"""The restart policy: whether to try again, and when. The coordinator and the driver both ask it. No I/O."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tfx_k8s_trainer._protocol.causes import Failure
from tfx_k8s_trainer._protocol.codec import record
from tfx_k8s_trainer._protocol.group_status import AttemptResult

_LONGEST_PAUSE = {"crash": 60.0, "preemption": 30.0}
_PROGRESS_WITHOUT_STEPS = 1800.0  # seconds of training


@record
class Budgets(NamedTuple):
    restarts: int = 0
    preemptions: int = 10
    renewed_by_progress: bool = True  # the preemptions are


class Decision(NamedTuple):
    terminal_failure: AttemptResult | None = None  # None to go on
    pause: float = 0.0


def decide(history: Sequence[AttemptResult], budgets: Budgets) -> Decision:
    counts = {"crash": 0, "preemption": 0, "lost": 0}
    in_a_row = {"crash": 0, "preemption": 0}
    furthest, pause = -math.inf, 0.0
    for attempt_result in history:
        if _made_progress(attempt_result, furthest):
            in_a_row = dict.fromkeys(in_a_row, 0)
            counts.update({"preemption": 0, "lost": 0} if budgets.renewed_by_progress else {})
        furthest = max(furthest, attempt_result.steps.last if attempt_result.steps else furthest)
        failure, pause = attempt_result.failure, 0.0
        if failure is None or failure.category in ("fatal", "stop"):
            return Decision(attempt_result)
        if failure.category == "free":
            continue
        counts["lost" if failure.cause == "lost" else failure.category] += 1
        # A loss that nobody has explained may be either, so it is charged to whichever budget has room.
        in_all = sum(counts.values()) > budgets.restarts + budgets.preemptions
        if in_all or counts["crash"] > budgets.restarts or counts["preemption"] > budgets.preemptions:
            return Decision(attempt_result)
        pause = min(_LONGEST_PAUSE[failure.category], 2.0 ** min(in_a_row[failure.category], 10) - 1)
        in_a_row[failure.category] += 1
    return Decision(None, pause)


def _made_progress(attempt_result: AttemptResult, furthest: float) -> bool:
    if attempt_result.steps:
        return attempt_result.steps.last > furthest
    return (
        attempt_result.started is not None and attempt_result.ended - attempt_result.started > _PROGRESS_WITHOUT_STEPS
    )


def reconsider(failure: Failure, history: Sequence[AttemptResult]) -> Failure:
    """Once an attempt has trained, the set-up is proven, and a worker that cannot start has a bad node."""
    has_trained = any(attempt_result.started is not None for attempt_result in history)
    if has_trained and failure.cause == "setup" and failure.worker is not None:
        return failure._replace(cause="bad_node")
    return failure


def seconds_trained(history: Sequence[AttemptResult]) -> float:
    return sum(
        attempt_result.ended - attempt_result.started
        for attempt_result in history
        if attempt_result.started is not None
    )


TIMEOUT = Failure("timeout", "Training did not finish within timeout. Raise it, or train for fewer steps.")


def timeout(notice: str) -> Failure:
    """`notice` says what the workers were waiting for. Then the number of steps is not to blame."""
    return Failure("timeout", f"The run did not end within timeout. {notice}") if notice else TIMEOUT
