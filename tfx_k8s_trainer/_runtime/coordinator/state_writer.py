"""Writes the coordinator's group status, curves and result to the run folder, where the driver reads them.

It has a thread of its own, as storage may be slow, full or away.
"""

from __future__ import annotations

import math
import os
import posixpath
import threading
import time
from collections.abc import Callable

from tfx_k8s_trainer import _storage
from tfx_k8s_trainer._debug import passed_over, swallowed
from tfx_k8s_trainer._protocol import folder, sharing, timeouts
from tfx_k8s_trainer._protocol.causes import Failure, TaskError
from tfx_k8s_trainer._protocol.folder import LaunchToken, RunFolder
from tfx_k8s_trainer._protocol.group_status import Details, GroupStatus, RunResult
from tfx_k8s_trainer._protocol.job_spec import REPLACEMENT_VARIABLE, JobSpec
from tfx_k8s_trainer._runtime.coordinator import commit, tensorboard
from tfx_k8s_trainer._runtime.shared.working_files import publishing

_RETRY_SECONDS = 0.5
_LAST_SECONDS = 1.5
# On a mounted bucket each call costs several requests. News is stored at once all the same.
_FUSE_CHECK_SECONDS = 6.0
_FUSE_STATUS_SECONDS = 9.0  # so in every second check
_FUSE_DETAILS_SECONDS = 60.0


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
        self._is_on_fuse = False
        self._shortcuts = _storage.Shortcuts(is_wanted=False)
        self._status_at = -math.inf
        self._details_at = -math.inf

    def run(self) -> None:
        with _storage.watched():
            with swallowed(OSError):
                self._is_on_fuse = _storage.is_fuse(self._folder.path)
            self._shortcuts = _storage.Shortcuts(self._is_on_fuse)
            pause = _FUSE_CHECK_SECONDS if self._is_on_fuse else timeouts.STORE
            while self._take_a_turn(is_urgent=self.hurry.wait(_RETRY_SECONDS if self.trouble else pause)):
                pass

    def _take_a_turn(self, is_urgent: bool) -> bool:
        """False when nothing more is to be stored."""
        if is_urgent:
            self.hurry.clear()
        with self._working:
            if is_urgent or self.trouble:
                self._shortcuts.close()  # the folder may have been mounted anew
            try:
                if self._is_finished or not self._leads():
                    return False
                self._store(is_urgent or bool(self.trouble) or not self._is_on_fuse)
                self.trouble = ""
            except OSError as error:
                passed_over(error)
                self.trouble = f"cannot write to {self._folder.path} ({error.strerror or error})."
        return True

    def finish(self, last: GroupStatus) -> None:
        """Takes as long as handing the files over does, and the coordinator goes on reporting meanwhile."""

        def store_last() -> None:
            self._shortcuts.close()
            if self._leads():
                self._store(everything=True)

        with self._working:
            self._is_finished = True
            self.group_status = last
            self.uncommitted = None
            with _storage.watched(_storage.BRIEF_SECONDS if self.trouble else None):
                if last.phase != "ended" or last.attempt_results[-1].failure:
                    self.hand_over()
                with swallowed(OSError):
                    _storage.retry(store_last, _LAST_SECONDS)

    def hand_over(self) -> None:
        with swallowed(OSError):
            sharing.hand_over(self._folder.path, self._job_spec.sharing)

    def _leads(self) -> bool:
        """A folder that has vanished fences nobody: it may be back soon. But nothing is written in its place."""
        launch_token = folder.poll(LaunchToken, self._folder.launch_token, self._shortcuts)
        if launch_token is None:
            raise FileNotFoundError("it has vanished")
        is_revoked = self._launch_token.is_revoked_by(launch_token)
        next_claim = self._shortcuts.to(self._folder.claim(self._job_spec.launch, self._coordinator + 1))
        _storage.refresh(posixpath.dirname(next_claim))
        if is_revoked or _storage.exists(next_claim):
            self._fenced(is_revoked)
            return False
        return True

    def _store(self, everything: bool) -> None:
        now = time.monotonic()
        group_status, self.group_status = self.group_status, None
        try:
            if self.details and (everything or now - self._details_at >= _FUSE_DETAILS_SECONDS):
                self._store_details()
                self._details_at = now
            if group_status and (everything or now - self._status_at >= _FUSE_STATUS_SECONDS):
                self._store_status(group_status)
                self._status_at = now
                group_status = None
        finally:
            self.group_status = self.group_status or group_status
        if self.uncommitted:
            failure = self._commit(self.uncommitted)
            self.uncommitted = None
            self._committed(failure)

    def _store_details(self) -> None:
        for attempt, details in list(self.details.items()):
            folder.write(self._shortcuts.to(self._folder.details(attempt)), details)
            with swallowed(OSError):
                self._events.add(attempt, details)
            if self.details[attempt] is details:
                del self.details[attempt]

    def _store_status(self, status: GroupStatus) -> None:
        if status.phase == "opening":
            _storage.make_folder(self._folder.logs(status.attempt))
            _storage.make_folder(self._folder.output(status.attempt, status.launch, status.coordinator))
        folder.write(self._shortcuts.to(self._folder.state), status)
        self._stored(status)

    def _commit(self, result: RunResult) -> Failure | None:
        output_dir = _storage.join(self._folder.path, result.output)
        _storage.bounded(publishing.publish)(self._job_spec, output_dir)
        try:
            files, folders = commit.commit(output_dir)
        except TaskError as error:
            return error.failure
        sharing.hand_over(self._folder.path, self._job_spec.sharing)
        if not self._leads():
            raise OSError("a newer worker 0 has taken over")
        folder.write(self._folder.result, result._replace(files=tuple(files.items()), folders=tuple(folders)))
        with swallowed(OSError):
            _storage.remove_file(self._folder.code)  # it may hold secrets, and no driver may come to remove it
            _storage.bounded(publishing.discard)(self._job_spec)
        return None
