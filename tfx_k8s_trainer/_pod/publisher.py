"""Gets the hub's snapshots to the executor, by worker 0's output and by the run folder."""

from __future__ import annotations

import contextlib
import json
import threading
import time
from typing import Any

from tfx_k8s_trainer import _storage
from tfx_k8s_trainer._pod import wire
from tfx_k8s_trainer._pod.console import Console
from tfx_k8s_trainer._pod.group import Group
from tfx_k8s_trainer._pod.layout import RunFolder, Ticket
from tfx_k8s_trainer._pod.snapshot import Snapshot

_PRINT_SECONDS = 1.0
_REPEAT_SECONDS = 5.0
_STORE_SECONDS = 2.0
_DETAILS_SECONDS = 15.0


class Publisher:
    """Storage is used from a thread of its own, as it may be slow or hang."""

    def __init__(self, folder: RunFolder, ticket: Ticket, console: Console) -> None:
        self._folder, self._ticket, self._console = folder, ticket, console
        self._printed: Snapshot | None = None
        self._printed_at = self._checked_at = self._details_at = 0.0
        self._unsaved: dict[str, bytes] = {}
        self._saving = threading.Lock()
        self.fenced = False
        self._folder_is_gone = False
        threading.Thread(target=self._keep_storing, daemon=True).start()

    def offer(self, group: Group, now: float) -> None:
        if self._printed and group.phase == self._printed.phase and now - self._checked_at < _PRINT_SECONDS:
            return
        self._checked_at = now
        snapshot = group.snapshot()
        self._unsaved[self._folder.state(self._ticket.attempt)] = snapshot.encode().encode()
        news = not self._printed or snapshot._replace(sequence=0) != self._printed._replace(sequence=0)
        if news or now - self._printed_at >= _REPEAT_SECONDS:
            self._printed, self._printed_at = snapshot, now
            self._console.write(wire.STATE_PREFIX + snapshot.encode())
        if group.progress.ranks and now - self._details_at >= _DETAILS_SECONDS:
            self._details_at = now
            self._unsaved[self._folder.details(self._ticket.attempt)] = _details(group)

    def finish(self, group: Group) -> None:
        """The last snapshot goes out only when everything that it vouches for is in place."""
        snapshot, attempt = group.snapshot(), self._ticket.attempt
        with self._saving:
            self._unsaved.clear()
            if not self._folder_is_gone:
                self._store_stubbornly(self._folder.details(attempt), _details(group))
                self._folder.hand_over(self._folder.attempt(attempt), self._folder.model_run, self._folder.checkpoints)
            self._console.write(wire.STATE_PREFIX + snapshot.encode())
            if not self._folder_is_gone:
                self._store_stubbornly(self._folder.state(attempt), snapshot.encode().encode())

    def _store_stubbornly(self, path: str, content: bytes) -> None:
        for _ in range(3):
            try:
                _storage.write(path, content)
                return
            except OSError:
                time.sleep(0.4)  # GCS takes one write a second to an object

    def _keep_storing(self) -> None:
        missing = 0
        while not self.fenced:
            time.sleep(_STORE_SECONDS)
            try:
                self.fenced, missing = self._folder.read_ticket() != self._ticket, 0
            except FileNotFoundError:
                missing += 1
                self.fenced = self._folder_is_gone = missing >= 3
                continue
            except (OSError, ValueError):
                continue
            with self._saving:
                while self._unsaved and not self.fenced:
                    with contextlib.suppress(OSError):
                        _storage.write(*self._unsaved.popitem())


def _details(group: Group) -> bytes:
    details: dict[str, Any] = {"ranks": group.progress.ranks, "curves": group.progress.curves()}
    return json.dumps(details).encode()
