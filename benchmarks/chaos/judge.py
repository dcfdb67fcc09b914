"""Compares a run's record, error and published model with the faults that `run` injected."""

import dataclasses
import functools
import hashlib
import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.chaos import workload
from benchmarks.chaos.schedule import WORKERS, Fault

Attempt = dict[str, Any]
_LINGER = 3.0  # a signal can take this long to arrive, and by then the next attempt may have begun


@dataclasses.dataclass(frozen=True)
class Blow:
    """A fault that was injected."""

    fault: Fault
    began: float
    ended: float
    node: str = ""  # that was powered off


def wrong_verdicts(attempts: Sequence[Attempt], blows: Sequence[Blow], error: str, may_restart: bool) -> Iterator[str]:
    """`attempts` are the run records', in order. Where faults overlap, any of them may be named as the cause."""
    for position, attempt in enumerate(attempts):
        # A driver that was killed has not closed its attempt.
        end = attempt["ended"] or min((later["started"] for later in attempts[position + 1 :]), default=math.inf)
        during = [blow for blow in blows if _seems_begun(blow) <= end and blow.ended + _LINGER >= attempt["started"]]
        if attempt["outcome"] == "succeeded":
            is_right = not any(blow.fault.kind.in_rank and blow.began >= attempt["training_since"] for blow in during)
        elif attempt["reason"] == "resized":
            is_right = len(attempt["members"]) < WORKERS
        else:
            is_right = any(_explains(blow, attempt) or _is_untold(blow, attempt, blows) for blow in during)
        if not is_right:
            done = ", ".join(f"{blow.fault.kind.name} at rank {blow.fault.rank}" for blow in during) or "nothing"
            yield f"attempt {attempt['number']} {attempt['outcome']} ({attempt['cause']!r}) after {done}"
    if not attempts:
        yield f"no attempt is on record: {error}"
    elif may_restart and error:
        yield f"the run had restarts to spare, and failed: {error}"
    elif not may_restart and len(attempts) > 1:
        yield "the run restarted without a budget"
    elif (attempts[-1]["outcome"] == "succeeded") == bool(error):
        yield f"the last attempt {attempts[-1]['outcome']}, and the step's error is {error!r}"
    elif error and not error.startswith(f"TrainingError: {attempts[-1]['cause']}"):
        yield f"the error does not open with the cause: {error}"


def _seems_begun(blow: Blow) -> float:
    """Kubernetes dates a deletion in whole seconds."""
    return math.floor(blow.began) if blow.fault.kind.outcome == "preempted" else blow.began


def _is_untold(blow: Blow, attempt: Attempt, blows: Sequence[Blow]) -> bool:
    """Only the kubelet knows how an agent died. If its pod is removed first, the verdict can only name the rank."""
    removals = (it for it in blows if it.fault.kind.outcome in ("preempted", "stopped"))
    is_removed = any(0 <= it.began - blow.began <= _LINGER for it in removals)
    kind = dataclasses.replace(blow.fault.kind, outcome="preempted", words="without a word")
    untold = dataclasses.replace(blow, fault=dataclasses.replace(blow.fault, kind=kind))
    return kind.name == "kill-agent" and is_removed and _explains(untold, attempt)


def _explains(blow: Blow, attempt: Attempt) -> bool:
    kind, cause = blow.fault.kind, attempt["cause"]
    # What is said of the fault, without the pod and node that every cause names.
    what = re.sub(r"\(pod [^)]*\)", "", cause)
    if (attempt["outcome"] or "stopped") != kind.outcome or not re.search(kind.words, what):
        return False
    if not kind.blames_rank:
        return True
    on_node = [worker["index"] for worker in attempt["workers"] if worker["node"] == blow.node]
    rank = attempt["failed_rank"]
    worker = None if rank is None else (attempt["members"] or range(WORKERS))[rank]
    return worker in (on_node if blow.node else [blow.fault.rank]) and cause.startswith(f"rank {rank} ")


def flaw_of_model(folder: Path, steps: int | None) -> str:
    """Empty if the folder holds exactly the model of all those steps."""
    if steps is None:
        return "a model was published before training was told to finish"
    state = functools.reduce(workload.advance, range(1, steps + 1), "")
    names = workload.PARTS
    wanted = {name: hashlib.sha256(b"".join(workload.chunks(state, name))).hexdigest() for name in names}
    found = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.glob("part-*")}
    if wrong := sorted(name for name in {*wanted, *found} if wanted.get(name) != found.get(name)):
        return f"{', '.join(wrong)} in {folder}: missing, or not those of step {steps}"
    try:
        return "" if json.loads((folder / "checksums.json").read_text()) == wanted else f"wrong checksums in {folder}"
    except (OSError, ValueError) as error:
        return f"no checksums in {folder}: {error}"
