"""Cuts a split into shards, each of which becomes one file, and deals them to the ranks. Pure."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

_Item = TypeVar("_Item")
_SHARDS = 256  # enough to keep many ranks busy, and to lose little with one
_MOST_BYTES = 8 << 20  # of input, as a shard is held in memory


def cut(rows: int, row_bytes: int, batch_size: int) -> list[range]:
    """Into whole batches, so that only a split's last is short. The number of ranks has no part in it."""
    batches = min(-(-rows // (_SHARDS * batch_size)), _MOST_BYTES // (row_bytes * batch_size))
    size = batch_size * max(1, batches)
    return [range(start, min(start + size, rows)) for start in range(0, rows, size)]


def share(items: Sequence[_Item], rank: int, world_size: int) -> Sequence[_Item]:
    """Neighbours, as compressed files and row groups are quick to read only from front to back."""
    return items[-(-len(items) * rank // world_size) : -(-len(items) * (rank + 1) // world_size)]
