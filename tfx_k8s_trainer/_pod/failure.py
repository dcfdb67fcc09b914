"""Why a rank or a worker failed, and which of several failures is the cause."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

MAX_DETAIL = 8000

# "setup" would fail again in the same way; "lost" means that contact ended and nobody said why.
Kind = Literal["exception", "exit", "signal", "memory", "stall", "setup", "lost"]

_PEER_TROUBLE = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Connection refused|Broken pipe|Socket closed|DistNetworkError"
    r"|remote process exited|communicator was aborted|UNAVAILABLE|UnavailableError|Collective ops is aborted"
    r"|[Cc]oordination service|distributed service detected fatal errors|gloo.*(Read error|Timed out)"
)


class Failure(NamedTuple):
    kind: Kind
    worker: int
    rank: int | None
    summary: str  # completes "rank 2 ..."
    detail: str = ""
    cure: str = ""
    consequence: bool = False  # it looks like what happens when some other rank has died


class SetupError(Exception):
    """This worker cannot train, and neither could its replacement."""

    def __init__(self, summary: str, cure: str) -> None:
        super().__init__(summary)
        self.summary, self.cure = summary, cure

    def failure(self, worker: int, rank: int | None = None) -> Failure:
        return Failure("setup", worker, rank, self.summary, cure=self.cure)


def blames_a_peer(text: str) -> bool:
    return bool(_PEER_TROUBLE.search(text))


def cause_first(failures: Iterable[Failure]) -> list[Failure]:
    """Sorts failures given in order of arrival. News of a death is slower than the exceptions that it causes."""
    return sorted(failures, key=lambda failure: (failure.consequence, failure.kind == "exception"))


def shorten(text: str, limit: int = MAX_DETAIL) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[... {len(text) - limit:,} characters left out ...]\n{text[-(limit // 2) :]}"
