"""The causes for which an attempt can end, and the category of each, which the restart policy acts on.

Ranks, agents, the coordinator and the driver all describe a failure in these terms.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from tfx_k8s_trainer._protocol import codec

MAX_DETAIL = 8000

Cause = Literal[
    "exception", "exit", "signal", "out_of_memory", "stall", "early_return", "unfinished_write",
    "preempted", "suspended", "bad_node", "lost",
    "resized", "quota", "stepped_down", "stale_imports",
    "setup", "invalid", "alone", "refused", "overprivileged", "startup_timeout", "timeout", "storage", "internal",
    "cancelled", "superseded",
]  # fmt: skip
Category = Literal["crash", "preemption", "free", "fatal", "stop"]

_CAUSES: dict[Category, tuple[Cause, ...]] = {
    "crash": ("exception", "exit", "signal", "out_of_memory", "stall", "early_return", "unfinished_write"),
    "preemption": ("preempted", "suspended", "bad_node", "lost"),  # lost: contact ended, and nobody has said why
    "free": ("resized", "quota", "stepped_down", "stale_imports"),
    "fatal": (
        "setup",
        "invalid",
        "alone",
        "refused",
        "overprivileged",
        "startup_timeout",
        "timeout",
        "storage",
        "internal",
    ),
    "stop": ("cancelled", "superseded"),
}
_CATEGORIES = {cause: category for category, causes in _CAUSES.items() for cause in causes}


@codec.stored("Failure", "cause", "summary", "worker", "rank", "detail", "cure", "secondary", "pod")
class Failure(NamedTuple):
    cause: Cause
    summary: str  # completes "rank 2 ..."; a whole sentence if no worker is to blame
    worker: int | None = None
    rank: int | None = None
    detail: str = ""
    cure: str = ""
    secondary: bool = False  # it looks like what happens when some other rank has died
    pod: str = ""  # which of the worker's pods

    @property
    def category(self) -> Category:
        return _CATEGORIES[self.cause]


class TaskError(Exception):
    """A failure whose cause and cure are known, so that a traceback would add nothing."""

    def __init__(self, cause: Cause, summary: str, cure: str) -> None:
        super().__init__(summary)
        self.failure = Failure(cause, summary, cure=cure)


def internal_error(error: BaseException, traceback: str, worker: int | None = None) -> Failure:
    what = f"an internal error of tfx-k8s-trainer ({type(error).__name__})"
    summary = f"The run met {what}." if worker is None else f"met {what}"
    return Failure("internal", summary, worker, detail=shorten(traceback), cure="Please report it.")


def trains_alone(evidence: str, cure: str) -> Failure:
    """`evidence` completes "it ..."."""
    otherwise = "If the ranks are meant to work alone, set the training argument independent_ranks."
    return Failure("alone", f"trains alone: it {evidence}", cure=f"{cure} {otherwise}")


def shorten(text: str, limit: int = MAX_DETAIL) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[... {len(text) - limit:,} characters left out ...]\n{text[-(limit // 2) :]}"
