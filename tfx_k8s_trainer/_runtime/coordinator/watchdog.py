"""Notices an attempt that makes no progress, asks the agents for stacks, and finds who holds it up. No I/O."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from tfx_k8s_trainer._frameworks import Framework
from tfx_k8s_trainer._protocol import messages, timeouts
from tfx_k8s_trainer._protocol.causes import Failure, shorten
from tfx_k8s_trainer._protocol.job_spec import JobSpec
from tfx_k8s_trainer._protocol.membership import Membership
from tfx_k8s_trainer._runtime.shared import blame

_AFTER_A_RETURN_SECONDS = 10.0
_RANKS_NAMED = 8

_Purpose = Literal["stall", "warning", "return"]
_OCCASIONS = {"stall": "at the stall_timeout", "warning": "after a long silence", "return": "after a peer returned"}


class _Inquiry(NamedTuple):
    purpose: _Purpose
    deadline: float
    stacks: dict[int, str]


class Watchdog:
    def __init__(
        self, job_spec: JobSpec, members: Membership, framework: Framework, tell: Callable[[object], None], now: float
    ) -> None:
        self._job_spec, self._members, self._framework, self._tell = job_spec, members, framework, tell
        self._active_at = now
        self._limits: dict[_Purpose, float] = {"stall": job_spec.stall_timeout or float("inf")}
        self._limits.update({"warning": job_spec.stall_warning, "return": _AFTER_A_RETURN_SECONDS})
        self._inquiry: _Inquiry | None = None
        self.findings: list[object] = []  # warnings and notices

    def note_activity(self, now: float) -> None:
        self._active_at = now

    def note_stack(self, stack: messages.Stack) -> None:
        if self._inquiry:
            self._inquiry.stacks[stack.rank] = stack.text

    def tick(self, returned: list[int], steps: Mapping[int, int], now: float) -> Failure | None:
        quiet, inquiry = now - self._active_at, self._inquiry
        finished = [rank for rank in returned if not self._members.is_server(rank)]
        if inquiry is None:
            due = (purpose for purpose, limit in self._limits.items() if quiet > limit)
            if purpose := next((purpose for purpose in due if purpose != "return" or finished), None):
                self._inquiry = _Inquiry(purpose, now + timeouts.STACKS, {})
                self._tell(messages.DumpStacks(_OCCASIONS[purpose]))
            return None
        stacks = {rank: inquiry.stacks.get(rank, "") for rank in self._members.ranks if rank not in returned}
        if now < inquiry.deadline and not inquiry.stacks.keys() >= stacks.keys():
            return None
        self._inquiry, limit = None, self._limits[inquiry.purpose]
        self._limits[inquiry.purpose] *= 6  # code that is silent by nature is not nagged
        rank = blame.holding_up(stacks, steps, self._framework)
        stack = stacks[rank] or "It did not answer the request for its stack."
        if inquiry.purpose == "stall":
            cure = (
                "Every rank's stack is in its log. If it was only slow, raise stall_timeout or call worker.report more."
            )
            summary = f"made no progress for {limit:g} s"
            return Failure("stall", summary, self._members.worker_of(rank), rank, shorten(stack), cure)
        if inquiry.purpose == "warning":
            text = f"No rank has made progress for {limit:g} s. Rank {rank} seems to hold the group up, at:"
            self.findings.append(messages.Warn(f"{text}\n{shorten(stack, 1500)}\nEvery rank's stack is in its log."))
        else:
            places = (f"rank {each} is at {_innermost(text)}" for each, text in list(stacks.items())[:_RANKS_NAMED])
            who = ", ".join(map(str, finished[:_RANKS_NAMED]))
            self.findings.append(messages.Notice(f"Rank {who} has returned, and {'; '.join(places)}."))
        return None


def _innermost(stack: str) -> str:
    return stack.partition("\n")[0].strip().removeprefix("File ") or "an unknown place"
