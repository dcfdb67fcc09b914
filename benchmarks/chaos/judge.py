"""Compares what a run did with the faults that were injected, and with its undisturbed twin."""

import dataclasses
import itertools
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from benchmarks.chaos.program import training as program
from benchmarks.chaos.schedule import WORKERS, Fault, Scenario
from tfx_k8s_trainer._history.run_record import AttemptRecord

# The weights are doubles near 1. Only the order of the ranks' sum may differ, as it does at another size.
_TOLERANCE = 1e-9
_LINGER_SECONDS = 3.0  # a signal can take this long to arrive, and by then the next attempt may have begun


class Entry(NamedTuple):
    step: int
    time: float
    weights: list[float]


Journal = list[Entry]  # of one attempt: what it restored, and then each step


@dataclasses.dataclass(frozen=True)
class Blow:
    """A fault that was injected."""

    fault: Fault
    began: float
    ended: float
    node: str = ""  # that was powered off


@dataclasses.dataclass(frozen=True)
class Attempt:
    record: AttemptRecord
    ended: float  # a driver that was killed has not closed its attempt, so this may be the next one's start
    journal: Journal

    def __str__(self) -> str:
        return f"attempt {self.record.number}"

    @property
    def was_resized(self) -> bool:
        return self.record.reason == "resized"


@dataclasses.dataclass(frozen=True)
class Evidence:
    scenario: Scenario
    blows: Sequence[Blow]
    attempts: Sequence[Attempt]  # in order
    error: str  # of the step
    goal: int | None  # the step at which training was told to finish
    twin: Journal
    models: Sequence[Path]  # that were published

    def during(self, attempt: Attempt) -> list[Blow]:
        return [
            blow
            for blow in self.blows
            if _seems_begun(blow) <= attempt.ended and blow.ended + _LINGER_SECONDS >= attempt.record.started
        ]


def wrong_verdicts(run: Evidence) -> Iterator[str]:
    """Each attempt ends as a fault should end it, and the step as its last attempt. Of several, any may be named."""
    for attempt in run.attempts:
        record = attempt.record
        if record.outcome == "succeeded":
            since = record.training_since or record.started
            is_right = not any(blow.fault.kind.in_rank and blow.began >= since for blow in run.during(attempt))
        else:
            is_right = attempt.was_resized or any(_accounts_for(run, blow, attempt) for blow in run.blows)
        if not is_right:
            done = ", ".join(f"{blow.fault.kind.name} at rank {blow.fault.rank}" for blow in run.during(attempt))
            yield f"{attempt} {record.outcome} ({record.cause!r}) after {done or 'nothing'}"
    if not run.attempts:
        yield f"no attempt is on record: {run.error}"
        return
    last = run.attempts[-1].record
    if run.scenario.may_restart and run.error:
        yield f"the run had restarts to spare, and failed: {run.error}"
    elif not run.scenario.may_restart and len(run.attempts) > 1:
        yield "the run restarted without a budget"
    elif (last.outcome == "succeeded") == bool(run.error):
        yield f"the last attempt {last.outcome}, and the step's error is {run.error!r}"
    elif run.error and not run.error.startswith(f"TrainingError: {last.cause}"):
        yield f"the error does not open with the cause: {run.error}"


def needless_restarts(run: Evidence) -> Iterator[str]:
    """One fault ends at most one attempt."""
    ended = [attempt for attempt in run.attempts if attempt.record.outcome != "succeeded" and not attempt.was_resized]
    for attempt in _left_over(ended, run.blows, lambda attempt, blow: _accounts_for(run, blow, attempt)):
        yield f"{attempt} ({attempt.record.cause!r}) has no fault of its own"


def needless_resizes(run: Evidence) -> Iterator[str]:
    """Only a small elastic group grows: once after its start, and once for each fault that took a pod away."""
    resized = [attempt for attempt in run.attempts if attempt.was_resized]
    for attempt in run.attempts:
        is_small = 0 < len(attempt.record.members) < WORKERS
        if is_small and not run.scenario.is_elastic:
            yield f"{attempt} had {len(attempt.record.members)} workers, in a run that is not elastic"
        elif attempt.was_resized and not is_small:
            yield f"{attempt} was resized, though it had all its workers"
    losses = [-math.inf, *(_seems_begun(blow) for blow in run.blows if blow.fault.kind.takes_a_pod)]
    for attempt in _left_over(resized, losses, lambda attempt, loss: loss <= attempt.ended):
        yield f"{attempt} was resized, with no lost worker to take back"


def lost_steps(run: Evidence) -> Iterator[str]:
    """No attempt goes back further than the saves in flight explain, and none at all after an orderly end."""
    trained = [attempt for attempt in run.attempts if attempt.journal]
    for earlier, later in itertools.pairwise(trained):
        reached = earlier.journal[-1].step
        least = max(earlier.journal[0].step, reached - _steps_at_risk(run, earlier))
        if later.journal[0].step < least:
            yield f"{earlier} reached step {reached}, and {later} went back to {later.journal[0].step}, below {least}"


def wrong_weights(run: Evidence) -> Iterator[str]:
    """After each restore and each step, the weights are the twin's."""
    for attempt in run.attempts:
        for entry in attempt.journal:
            if not _is_close(entry.weights, run.twin[entry.step].weights):
                yield f"{attempt} began at step {attempt.journal[0].step}, and differs from its twin at {entry.step}"
                break


def wrong_models(run: Evidence) -> Iterator[str]:
    """A step that succeeds publishes one whole model, which is the twin's. One that fails publishes none."""
    if len(run.models) != (0 if run.error else 1):
        yield f"the step {'failed' if run.error else 'succeeded'} with {len(run.models)} models"
    for folder in run.models:
        found = {path.name: path.read_bytes() for path in folder.glob("*")}
        if run.goal is None:
            yield "a model was published before training was told to finish"
        elif found.keys() != {"weights.json", *program.PARTS}:
            yield f"{folder} holds {sorted(found)}"
        elif not _is_close(weights := json.loads(found["weights.json"] or "[]"), run.twin[run.goal].weights):
            yield f"{folder} does not hold the twin's weights of step {run.goal}"
        elif wrong := [name for name in program.PARTS if found[name] != b"".join(program.chunks(weights, name))]:
            yield f"{', '.join(wrong)} in {folder} do not belong to its weights"


CHECKS: dict[str, Callable[[Evidence], Iterator[str]]] = {
    "wrong verdicts": wrong_verdicts,
    "needless restarts": needless_restarts,
    "needless resizes": needless_resizes,
    "lost steps": lost_steps,
    "wrong weights": wrong_weights,
    "wrong models": wrong_models,
}


def _steps_at_risk(run: Evidence, attempt: Attempt) -> int:
    blows = [blow for blow in run.during(attempt) if _may_disturb(blow, attempt.journal)]
    if len(attempt.journal) > 1 and attempt.journal[-1].step != run.goal:
        first_step_at = attempt.journal[1].time
        has_notice = [blow.fault.kind.gives_notice and blow.began > first_step_at for blow in blows]
        if has_notice == ([] if attempt.was_resized else [True]):
            return 0
    outages = sum(blow.fault.kind.name == "storage-outage" for blow in blows)
    # A save waits for the one before it, so the one before that is whole. An outage may undo one more.
    return (2 + outages) * program.CHECKPOINT_STEPS


def _may_disturb(blow: Blow, journal: Journal) -> bool:
    kind = blow.fault.kind
    felt_until = blow.ended + (_LINGER_SECONDS if kind.is_a_deletion else 0)
    return kind.name != "stray-connections" and felt_until >= journal[0].time


def _left_over(attempts: Sequence[Attempt], causes: Sequence, fits: Callable[..., bool]) -> list[Attempt]:
    """The attempts that remain when as many as can be are each paired with a cause of their own."""
    fitting = np.array([[fits(attempt, cause) for cause in causes] for attempt in attempts], dtype=bool)
    fitting = fitting.reshape(len(attempts), len(causes))
    pairs = zip(*linear_sum_assignment(fitting, maximize=True), strict=True)
    paired = {row for row, column in pairs if fitting[row, column]}
    return [attempt for row, attempt in enumerate(attempts) if row not in paired]


def _is_close(weights: list[float], wanted: list[float]) -> bool:
    return len(weights) == len(wanted) and np.allclose(weights, wanted, rtol=0, atol=_TOLERANCE)


def _seems_begun(blow: Blow) -> float:
    """Kubernetes dates a deletion in whole seconds."""
    return math.floor(blow.began) if blow.fault.kind.is_a_deletion else blow.began


def _accounts_for(run: Evidence, blow: Blow, attempt: Attempt) -> bool:
    if blow not in run.during(attempt):
        return False
    kind = blow.fault.kind
    if _is_named(blow, attempt.record, kind.outcome, kind.words):
        return True
    # Only the kubelet knows how an agent died. If its pod is removed first, the verdict can only name the rank.
    removals = (other for other in run.blows if other.fault.kind.outcome in ("preempted", "stopped"))
    is_removed = any(0 <= other.began - blow.began <= _LINGER_SECONDS for other in removals)
    return kind.name == "kill-agent" and is_removed and _is_named(blow, attempt.record, "preempted", "without a word")


def _is_named(blow: Blow, record: AttemptRecord, outcome: str, words: str) -> bool:
    # Every cause names a pod and a node, so those words say nothing of the fault.
    cause = re.sub(r"\(pod [^)]*\)", "", record.cause)
    if (record.outcome or "stopped") != outcome or not re.search(words, cause):
        return False
    if not blow.fault.kind.blames_rank:
        return True
    if record.failed_rank is None or not cause.startswith(f"rank {record.failed_rank} "):
        return False
    blamed = (record.members or range(WORKERS))[record.failed_rank]
    if blow.node:
        return any(worker.index == blamed and worker.node == blow.node for worker in record.workers)
    return blamed == blow.fault.rank
