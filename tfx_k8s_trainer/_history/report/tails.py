"""Reads, for the report, the ends of the ranks' logs that are most likely to explain a run."""

from __future__ import annotations

import dataclasses

from tfx_k8s_trainer._errors import ConfigError
from tfx_k8s_trainer._history.run_record import RunRecord
from tfx_k8s_trainer._protocol import logfile
from tfx_k8s_trainer._protocol.folder import RunFolder

_FIRST_RANKS = 4
_EARLIER_ATTEMPTS = 4
_LINES = 60
_BYTES = 16_000


@dataclasses.dataclass(frozen=True)
class Tail:
    attempt: int
    rank: int
    failed: bool
    text: str


def collect(record: RunRecord, folder: RunFolder) -> list[Tail]:
    """The last attempt's failed rank and first few, then the failed rank of the attempts before it."""
    tails = []
    for attempt in reversed(record.attempts[-1 - _EARLIER_ATTEMPTS :]):
        size = len(attempt.members or attempt.workers) * record.ranks_per_worker
        first = range(min(size, _FIRST_RANKS)) if attempt is record.attempts[-1] else ()
        tails += [
            Tail(attempt.number, rank, rank == attempt.failed_rank, _read(folder.log(attempt.number, rank)))
            for rank in dict.fromkeys([attempt.failed_rank, *first])
            if rank is not None
        ]
    return [tail for tail in tails if tail.text]


def _read(path: str) -> str:
    try:
        data = b"".join(logfile.read(path, -_BYTES))
    except (OSError, ConfigError) as error:
        return f"[cannot be read: {error}]"
    lines = data.rstrip(b"\n").split(b"\n")
    if len(data) >= _BYTES:
        lines = lines[1:] or lines  # the first is cut
    return "\n".join(map(logfile.readable, lines[-_LINES:]))
