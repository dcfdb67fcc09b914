"""Puts a verdict into words: what happened, where, and what to do. Pure."""

from __future__ import annotations

from tfx_k8s_trainer._plan import Plan
from tfx_k8s_trainer._pod.failure import Failure
from tfx_k8s_trainer._supervisor import restarts
from tfx_k8s_trainer._supervisor.state import Attempt
from tfx_k8s_trainer._supervisor.verdict import Verdict


def cause(verdict: Verdict, attempt: Attempt, plan: Plan) -> str:
    """One line."""
    failure = verdict.failure
    if failure is None:
        return verdict.reason
    summary = failure.summary
    if failure.kind == "memory" and plan.args.memory_per_worker and plan.args.backend != "local":
        summary += f" at its {plan.args.memory_per_worker} limit"
    return f"{_who(failure, attempt, plan)} {summary}"


def explain(verdict: Verdict, attempt: Attempt, plan: Plan, now: float) -> str:
    """The text of the error that ends a run."""
    failure = verdict.failure
    facts = [restarts.spent_budget(verdict.kind, plan.args)]
    if failure and attempt.trained:
        others = plan.size * plan.ranks_per_worker - len(_ranks(failure, plan))
        facts.insert(0, f"This was {now - attempt.started:.0f} s into attempt {attempt.number}.")
        if others:
            facts.append(f"The other {'rank was' if others == 1 else f'{others} ranks were'} stopped as a result.")
    lines = [
        cause(verdict, attempt, plan),
        failure and failure.detail,
        failure and _cure(failure, plan),
        " ".join(filter(None, facts)),
        f"Logs and report: {plan.run_dir}/",
    ]
    return "\n".join(line for line in lines if line)


def _ranks(failure: Failure, plan: Plan) -> range:
    if failure.rank is not None:
        return range(failure.rank, failure.rank + 1)
    return range(failure.worker * plan.ranks_per_worker, (failure.worker + 1) * plan.ranks_per_worker)


def _who(failure: Failure, attempt: Attempt, plan: Plan) -> str:
    ranks = _ranks(failure, plan)
    who = f"rank {ranks[0]}" if len(ranks) == 1 else f"worker {failure.worker}, with ranks {ranks[0]} to {ranks[-1]},"
    worker = attempt.workers.get(failure.worker)
    places = {"pod": worker.status.pod, "node": worker.status.node} if worker else {}
    where = ", ".join(f"{kind} {name}" for kind, name in places.items() if name)
    return f"{who} ({where})" if where else who


def _cure(failure: Failure, plan: Plan) -> str:
    if failure.kind != "memory":
        return failure.cure
    if plan.args.backend == "local":
        return "Use fewer workers or smaller batches."
    return f"{'Raise' if plan.args.memory_per_worker else 'Set'} memory_per_worker."
