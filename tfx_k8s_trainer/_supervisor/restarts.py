"""Whether to try again, and when. Pure."""

from __future__ import annotations

import collections
import dataclasses

from tfx_k8s_trainer._config.args import TrainingArgs
from tfx_k8s_trainer._supervisor.verdict import Kind, Verdict

_LONGEST_PAUSE = {"crashed": 60.0, "preempted": 30.0, "crowded": 20.0}
_BUDGETS = {"crashed": "max_restarts", "preempted": "max_preemptions"}


def reconsider(verdict: Verdict, has_trained: bool) -> Verdict:
    """Once an earlier attempt has trained, the set-up is proven, and a worker that cannot start has a bad node."""
    if has_trained and verdict.kind == "hopeless" and verdict.failure:
        return dataclasses.replace(verdict, kind="preempted")
    return verdict


def pause_before_retry(history: list[Kind], args: TrainingArgs, jitter: float) -> float | None:
    """None to give up. `history` ends with the verdict just reached; `jitter` is between 0 and 1."""
    kind = history[-1]
    count = collections.Counter(history)[kind]
    if kind not in _LONGEST_PAUSE or (kind in _BUDGETS and count > getattr(args, _BUDGETS[kind])):
        return None
    if kind == "crowded":  # runs that each hold part of a quota must not come back together
        return min(_LONGEST_PAUSE[kind], 2.0 ** min(count + 1, 10)) * jitter
    return min(_LONGEST_PAUSE[kind], 2.0 ** min(count - 1, 10) - 1) * (0.5 + jitter / 2)


def spent_budget(kind: Kind, args: TrainingArgs) -> str:
    """A sentence for the error when a budget is what ended the run."""
    if kind == "preempted" or (kind == "crashed" and args.max_restarts):
        return f"{_BUDGETS[kind]} ({getattr(args, _BUDGETS[kind])}) is used up."
    return ""
