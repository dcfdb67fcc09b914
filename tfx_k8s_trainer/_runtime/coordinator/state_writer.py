"""Writes the coordinator's group status, curves and result to the run folder, where the driver reads them.

It has a thread of its own, as storage may be slow, full or away.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable

from tfx_k8s_trainer import _storage
from tfx_k8s_trainer._debug import passed_over, swallowed
from tfx_k8s_trainer._protocol import folder, signing, timeouts
from tfx_k8s_trainer._protocol.causes import Failure, TaskError
from tfx_k8s_trainer._protocol.folder import LaunchToken, RunFolder
from tfx_k8s_trainer._protocol.group_status import Details, GroupStatus, RunResult
from tfx_k8s_trainer._protocol.job_spec import REPLACEMENT_VARIABLE, JobSpec
from tfx_k8s_trainer._runtime.coordinator import commit, tensorboard

_RETRY_SECONDS = 0.5
_LAST_TRIES = 3


def take_the_lead(job_spec: JobSpec, say: Callable[[str], None]) -> tuple[int, GroupStatus | None]:
    """This coordinator's number, and the last group status of the one before it."""
    run = RunFolder(job_spec.run_dir)

    def last_status() -> GroupStatus | None:
        state = folder.read(GroupStatus, run.state)
        return state if state and state.launch == job_spec.launch else None

    # Kubernetes makes a replacement while the old pod still has its grace period, in which it may checkpoint.
    previous, changed_at = last_status(), time.monotonic()
    if previous and previous.is_running and REPLACEMENT_VARIABLE not in os.environ:
        say("Waiting for the earlier worker 0 to end.")
        while previous and previous.is_running and time.monotonic() - changed_at < timeouts.SILENCE:
            time.sleep(_RETRY_SECONDS)
            earlier, previous = previous, last_status()
            changed_at = changed_at if earlier[:3] == (previous or ())[:3] else time.monotonic()
    number, mark = previous.coordinator + 1 if previous else 1, os.urandom(8).hex().encode()
    while not _storage.create(run.claim(job_spec.launch, number), mark):
        number += 1
    return number, last_status() if number > 1 else None


class StateWriter:
    """Other threads leave work in its fields; it answers through the callbacks, on its own thread."""

    def __init__(
        self,
        job_spec: JobSpec,
        coordinator: int,
        launch_token: LaunchToken,
        stored: Callable[[GroupStatus], None],
        committed: Callable[[Failure | None], None],
        fenced: Callable[[bool], None],
    ) -> None:
        """`fenced` is told whether the whole launch has been given up, and not only this coordinator."""
        self._job_spec, self._coordinator, self._folder = job_spec, coordinator, RunFolder(job_spec.run_dir)
        self._launch_token = launch_token
        self._stored, self._committed, self._fenced = stored, committed, fenced
        self._events = tensorboard.EventFiles(self._folder.tensorboard, f"{job_spec.launch}-{coordinator}")
        self.details: dict[int, Details] = {}
        self.group_status: GroupStatus | None = None
        self.uncommitted: RunResult | None = None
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

    def finish(self, last: GroupStatus) -> None:
        """Takes as long as handing the files over does, and the coordinator goes on reporting meanwhile."""
        with self._working:
            self._is_finished, self.group_status, self.uncommitted = True, last, None
            if last.phase == "ended" and last.attempt_results[-1].failure:
                commit.hand_over(self._folder)
            for _ in range(_LAST_TRIES):
                with swallowed(OSError):
                    return self._store() if self._leads() else None
                time.sleep(_RETRY_SECONDS)
        return None

    def _leads(self) -> bool:
        """A folder that has vanished fences nobody: it may be back soon. But nothing is written in its place."""
        launch_token = folder.read(LaunchToken, self._folder.launch_token)
        if launch_token is None:
            raise FileNotFoundError("it has vanished")
        is_revoked = self._launch_token.is_revoked_by(launch_token)
        _storage.refresh(self._folder.group)
        if is_revoked or _storage.exists(self._folder.claim(self._job_spec.launch, self._coordinator + 1)):
            self._fenced(is_revoked)
            return False
        return True

    def _store(self) -> None:
        group_status, self.group_status = self.group_status, None
        try:
            for attempt, details in list(self.details.items()):
                folder.write(self._folder.details(attempt), details)
                with swallowed(OSError):
                    self._events.add(attempt, details)
                if self.details[attempt] is details:
                    del self.details[attempt]
            if group_status:
                if group_status.phase == "opening":
                    _storage.make_folder(self._folder.logs(group_status.attempt))
                    _storage.make_folder(
                        self._folder.output(group_status.attempt, group_status.launch, group_status.coordinator)
                    )
                folder.write(self._folder.state, group_status)
                self._stored(group_status)
        except OSError:
            self.group_status = self.group_status or group_status
            raise
        if self.uncommitted:
            failure, self.uncommitted = self._commit(self.uncommitted), None
            self._committed(failure)

    def _commit(self, result: RunResult) -> Failure | None:
        try:
            files, folders = commit.commit(_storage.join(self._folder.path, result.output))
        except TaskError as error:
            return error.failure
        commit.hand_over(self._folder)
        if not self._leads():
            raise OSError("a newer worker 0 has taken over")
        whole = result._replace(files=tuple(files.items()), folders=tuple(folders))
        folder.write(self._folder.result, signing.signed(whole, self._job_spec.key))
        return None
