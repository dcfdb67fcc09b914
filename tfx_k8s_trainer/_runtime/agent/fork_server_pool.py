"""Keeps a warm parent for each of a worker's ranks, and has them fork the ranks of the next attempt."""

from __future__ import annotations

import os
from collections.abc import Callable

from tfx_k8s_trainer import _debug
from tfx_k8s_trainer._protocol import messages
from tfx_k8s_trainer._runtime.agent.rank_process import Parent, RankProcess
from tfx_k8s_trainer._runtime.shared import processes


class Nursery:
    def __init__(
        self, parents: list[Parent], spawn: Callable[[], Parent], listen: Callable[[RankProcess], None]
    ) -> None:
        self._parents, self._spawn, self._listen = dict(enumerate(parents)), spawn, listen
        self._safe_imports: int | None = None
        self.ranks: dict[int, RankProcess] = {}  # by local rank

    @property
    def idle_parents(self) -> list[int]:
        return [parent.pid for parent in self._parents.values()]

    def prepare(self, slot: int, variables: dict[str, str]) -> None:
        if slot not in self._parents:
            self._parents[slot] = self._spawn()
        self.ranks[slot] = RankProcess(self._parents[slot], variables, self._safe_imports)
        self._listen(self.ranks[slot])

    def note_fork(self, slot: int, news: messages.Forked) -> None:
        rank = self.ranks[slot]
        if news.safe_imports is not None:
            self._safe_imports = news.safe_imports
            self._retire(rank.parent)
        if news.pid is None:
            self.start_cold(slot, rank.parent.variables or {})
            return
        rank.pid, rank.variables_read, rank.state = news.pid, news.variables_read, "forked"

    def suits(self, slot: int, variables: dict[str, str]) -> bool:
        """Whether its libraries would have been imported in the same way under these variables."""
        rank = self.ranks[slot]
        known = rank.parent.variables or {}
        changed = [name for name in rank.variables_read if variables.get(name) != known.get(name)]
        if changed:
            _debug.note(f"A rank starts cold, as a library read {', '.join(changed)} when it was imported.")
        return not changed

    def start_cold(self, slot: int, variables: dict[str, str]) -> None:
        rank = self.ranks.pop(slot)
        rank.kill()
        rank.close()
        if rank.parent in self._parents.values():
            processes.kill(rank.parent.pid)
            self._retire(rank.parent)
        self.prepare(slot, variables)

    def reap(self) -> dict[int, int]:
        """The exit codes of the children that have ended, by process id."""
        ended = {}
        try:
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                ended[child[0]] = os.waitstatus_to_exitcode(child[1])
        except ChildProcessError:
            pass  # there is none
        for parent in list(self._parents.values()):
            if parent.pid in ended:
                self._retire(parent)
        return ended

    def clear(self) -> None:
        for rank in self.ranks.values():
            rank.close()
        self.ranks = {}

    def _retire(self, parent: Parent) -> None:
        self._parents = {slot: other for slot, other in self._parents.items() if other is not parent}
        parent.control.close()
