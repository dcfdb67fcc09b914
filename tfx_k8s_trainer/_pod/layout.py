"""The run folder, which the executor and the workers share."""

from __future__ import annotations

import contextlib
import json
import os
import stat
from typing import NamedTuple

from tfx_k8s_trainer import _storage

# The names that TFX gives these two folders of a Model artifact.
SERVING_FOLDER = "Format-Serving"
EVAL_FOLDER = "Format-TFMA"


class Ticket(NamedTuple):
    """Which group may train now. Reading it proves that storage is shared; a group that it does not name stops."""

    launch: str
    attempt: int


VOID_TICKET = Ticket(launch="", attempt=0)


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = path
        self.record = _storage.join(path, "run.json")
        self.report = _storage.join(path, "report.html")
        self.owner = _storage.join(path, "owner")
        self.code = _storage.join(path, "code.zip")
        self.checkpoints = _storage.join(path, "checkpoints")
        self.model_run = _storage.join(path, "model_run")
        self._ticket = _storage.join(path, "ticket.json")

    def attempt(self, number: int) -> str:
        return _storage.join(self.path, f"attempt-{number}")

    def logs(self, attempt: int) -> str:
        return _storage.join(self.attempt(attempt), "logs")

    def log(self, attempt: int, rank: int) -> str:
        return _storage.join(self.logs(attempt), f"rank-{rank}.log")

    def state(self, attempt: int) -> str:
        return _storage.join(self.attempt(attempt), "state.json")

    def details(self, attempt: int) -> str:
        return _storage.join(self.attempt(attempt), "details.json")

    def claim(self, ticket: Ticket) -> str:
        """Exists once a hub has taken this ticket."""
        return _storage.join(self.attempt(ticket.attempt), f"claim-{ticket.launch}")

    def model(self, ticket: Ticket) -> str:
        return _storage.join(self.attempt(ticket.attempt), f"model-{ticket.launch}")

    def read_ticket(self) -> Ticket:
        return Ticket(**json.loads(_storage.read(self._ticket)))

    def write_ticket(self, ticket: Ticket) -> None:
        _storage.write(self._ticket, json.dumps(ticket._asdict()).encode())

    def hand_over(self, *folders: str) -> None:
        """Lets the executor read, move and delete what workers wrote there, when it is another user."""
        if _storage.is_uri(self.path):
            return
        with contextlib.suppress(OSError):
            executor = os.stat(self._ticket)
            if executor.st_uid in (0, os.geteuid()):
                return
            for folder in folders:
                for base, _, names in os.walk(folder):
                    for path in (base, *(os.path.join(base, name) for name in names)):
                        _give(path, executor)


def _give(path: str, owner: os.stat_result) -> None:
    try:
        os.lchown(path, owner.st_uid, owner.st_gid)
    except OSError:
        with contextlib.suppress(OSError):
            mode = os.lstat(path).st_mode
            if not stat.S_ISLNK(mode):
                os.chmod(path, mode | (0o777 if stat.S_ISDIR(mode) else 0o444))
