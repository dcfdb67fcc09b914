"""The hub's use of the run folder. It has a thread of its own, as storage may be slow, full or away."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable

from tfx_k8s_trainer import _storage
from tfx_k8s_trainer._debug import passed_over, swallowed
from tfx_k8s_trainer._protocol import folder, signing, timeouts
from tfx_k8s_trainer._protocol.causes import Failure, TaskError
from tfx_k8s_trainer._protocol.folder import RunFolder, Ticket
from tfx_k8s_trainer._protocol.group_status import Details, Result, Snapshot
from tfx_k8s_trainer._protocol.job_spec import SUCCESSOR_VARIABLE, Briefing
from tfx_k8s_trainer._runtime.coordinator import commit, tensorboard

_RETRY_SECONDS = 0.5
_LAST_TRIES = 3


def take_the_lead(briefing: Briefing, say: Callable[[str], None]) -> tuple[int, Snapshot | None]:
    """This hub's number, and the last word of the one before it."""
    run = RunFolder(briefing.run_dir)

    def last_word() -> Snapshot | None:
        state = folder.read(Snapshot, run.state)
        return state if state and state.launch == briefing.launch else None

    # Kubernetes makes a pod's successor while that one still has its grace period, in which it may checkpoint.
    previous, changed_at = last_word(), time.monotonic()
    if previous and previous.is_running and SUCCESSOR_VARIABLE not in os.environ:
        say("Waiting for the earlier worker 0 to end.")
        while previous and previous.is_running and time.monotonic() - changed_at < timeouts.SILENCE:
            time.sleep(_RETRY_SECONDS)
            earlier, previous = previous, last_word()
            changed_at = changed_at if earlier[:3] == (previous or ())[:3] else time.monotonic()
    number, mark = previous.hub + 1 if previous else 1, os.urandom(8).hex().encode()
    while not _storage.create(run.claim(briefing.launch, number), mark):
        number += 1
    return number, last_word() if number > 1 else None


class Scribe:
    """Other threads leave work in its fields; it answers through the callbacks, on its own thread."""

    def __init__(
        self,
        briefing: Briefing,
        hub: int,
        ticket: Ticket,
        stored: Callable[[Snapshot], None],
        sealed: Callable[[Failure | None], None],
        fenced: Callable[[bool], None],
    ) -> None:
        """`fenced` is told whether the whole launch has been given up, and not only this hub."""
        self._briefing, self._hub, self._folder = briefing, hub, RunFolder(briefing.run_dir)
        self._ticket = ticket
        self._stored, self._sealed, self._fenced = stored, sealed, fenced
        self._events = tensorboard.EventFiles(self._folder.tensorboard, f"{briefing.launch}-{hub}")
        self.details: dict[int, Details] = {}
        self.snapshot: Snapshot | None = None
        self.unsealed: Result | None = None
        self.trouble = ""
        self.hurry = threading.Event()
        self._working = threading.Lock()
        self._is_finished = False

    def run(self) -> None:
        while True:
            self.hurry.wait(_RETRY_SECONDS if self.trouble else timeouts.STORE)
            self.hurry.clear()
            with self._working:
                try:
                    if self._is_finished or not self._leads():
                        return
                    self._store()
                    self.trouble = ""
                except OSError as error:
                    passed_over(error)
                    self.trouble = f"cannot write to {self._folder.path} ({error.strerror or error})."

    def finish(self, last: Snapshot) -> None:
        """Takes as long as handing the files over does, and the hub goes on reporting meanwhile."""
        with self._working:
            self._is_finished, self.snapshot, self.unsealed = True, last, None
            if last.phase == "ended" and last.endings[-1].failure:
                commit.hand_over(self._folder)
            for _ in range(_LAST_TRIES):
                with swallowed(OSError):
                    return self._store() if self._leads() else None
                time.sleep(_RETRY_SECONDS)
        return None

    def _leads(self) -> bool:
        """A folder that has vanished fences nobody: it may be back soon. But nothing is written in its place."""
        ticket = folder.read(Ticket, self._folder.ticket)
        if ticket is None:
            raise FileNotFoundError("it has vanished")
        is_revoked = self._ticket.is_revoked_by(ticket)
        _storage.refresh(self._folder.group)
        if is_revoked or _storage.exists(self._folder.claim(self._briefing.launch, self._hub + 1)):
            self._fenced(is_revoked)
            return False
        return True

    def _store(self) -> None:
        snapshot, self.snapshot = self.snapshot, None
        try:
            for attempt, details in list(self.details.items()):
                folder.write(self._folder.details(attempt), details)
                with swallowed(OSError):
                    self._events.add(attempt, details)
                if self.details[attempt] is details:
                    del self.details[attempt]
            if snapshot:
                if snapshot.phase == "opening":
                    _storage.make_folder(self._folder.logs(snapshot.attempt))
                    _storage.make_folder(self._folder.output(snapshot.attempt, snapshot.launch, snapshot.hub))
                folder.write(self._folder.state, snapshot)
                self._stored(snapshot)
        except OSError:
            self.snapshot = self.snapshot or snapshot
            raise
        if self.unsealed:
            failure, self.unsealed = self._seal(self.unsealed), None
            self._sealed(failure)

    def _seal(self, result: Result) -> Failure | None:
        try:
            files, folders = commit.seal(_storage.join(self._folder.path, result.output))
        except TaskError as error:
            return error.failure
        commit.hand_over(self._folder)
        if not self._leads():
            raise OSError("a newer worker 0 has taken over")
        whole = result._replace(files=tuple(files.items()), folders=tuple(folders))
        folder.write(self._folder.result, signing.signed(whole, self._briefing.key))
        return None
