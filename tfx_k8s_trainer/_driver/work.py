"""Describes the work to be done, and chooses and claims the run that does it. `run` calls it.

A run is named by its work, and numbered when the same work is done again. An index beside the runs has a folder for
each work, with an empty file `N` for each run, and `N.delivered-EXECUTION` once its result has been published.
"""

from __future__ import annotations

import dataclasses
import logging
import time
from typing import NamedTuple

from tfx_k8s_trainer import _storage
from tfx_k8s_trainer._backends.plan import Plan, digest, is_within, run_name
from tfx_k8s_trainer._config import values
from tfx_k8s_trainer._config.args import TrainingArgs
from tfx_k8s_trainer._driver import ownership
from tfx_k8s_trainer._errors import ConfigError
from tfx_k8s_trainer._packaging.user_code import Code
from tfx_k8s_trainer._protocol.job_spec import Task, is_secret_name

_log = logging.getLogger(__name__)
_INDEX = ".runs-index-1"  # with its format's version
CACHE_FOLDER = ".tfx-k8s-trainer-cache"
_RUNS_CONSIDERED = 20


@dataclasses.dataclass(frozen=True)
class Work:
    title: str
    root: str  # runs are made in its folder `runs`
    args: TrainingArgs  # resolved
    task: Task
    code: Code
    purpose: object  # JSON data: all else that decides the result, such as the inputs
    execution: str  # the same when a caller is retried, and different when it asks for the work anew
    cache_dir: str
    uninherited: tuple[str, ...] = ()

    @property
    def identity(self) -> str:
        """Placement is left out, so that a run resumes with more memory or other nodes."""
        args = self.args
        # Two claims can be mounted at the same path, so a path alone does not say which root this is.
        storage = [source for path, source in args.volumes.items() if is_within(self.root, path)]
        env = {name: None if is_secret_name(name) else value for name, value in args.env.items()}  # those get renewed
        settings = [args.framework, args.image, args.packages, env, args.checkpoint_dir]
        return digest([self.title, self.root, storage, self.code.digest, self.purpose, settings])

    def plan(self, number: int) -> Plan:
        name = run_name(self.title, f"{self.identity}-{number}")
        run_dir = _storage.join(self.root, "runs", name)
        return Plan(name, self.args, self.task, run_dir, self.cache_dir, uninherited=self.uninherited)


class Choice(NamedTuple):
    number: int
    last_owner: int = 0
    is_new: bool = True


class Index:
    def __init__(self, work: Work) -> None:
        self._work, self._folder = work, _storage.join(work.root, _INDEX, work.identity)
        self._published_here = f"delivered-{digest(work.execution)}"  # "delivered" is the stored name

    def choose(self) -> Choice:
        """This execution's own run, else the latest unfinished one that has no driver, else a new one."""
        marks: dict[int, set[str]] = {}
        for digits, _, mark in (name.partition(".") for name in _storage.list_files(self._folder)):
            if digits.isdigit() and (not mark or mark.startswith("delivered-")) and not mark.endswith(".tmp"):
                marks.setdefault(int(digits), set()).update(filter(None, [mark]))
        numbers = [it for it in sorted(marks, reverse=True) if not marks[it] or self._published_here in marks[it]]
        owners = {number: ownership.find(self._work.plan(number).folder) for number in numbers[:_RUNS_CONSIDERED]}
        for number, (_, owner) in owners.items():
            if marks[number] or (owner and owner.execution == digest(self._work.execution)):
                return Choice(number, self._await_release(number), is_new=False)
        for number, (last, owner) in owners.items() if self._work.args.resume else ():
            plan = self._work.plan(number)
            if not ownership.is_alive(plan.folder, last, owner):
                return Choice(number, last, is_new=not last)
            _log.info("The run %s does the same work, and its driver is alive. Leaving it alone.", plan.name)
        return Choice(max(marks, default=0) + 1)

    def claim(self, choice: Choice) -> ownership.Ownership | None:
        """None if another driver was quicker."""
        plan = self._work.plan(choice.number)
        if choice.is_new:
            _storage.write(_storage.join(self._folder, str(choice.number)), b"")
        _storage.make_folder(plan.run_dir)
        claim = ownership.Ownership(plan.folder, choice.last_owner + 1, digest(self._work.execution))
        return claim if claim.acquire() else None

    def note_published(self, choice: Choice) -> None:
        _storage.write(_storage.join(self._folder, f"{choice.number}.{self._published_here}"), b"")

    def _await_release(self, number: int) -> int:
        """Two drivers of one execution would publish to the same place."""
        plan, started, told_at = self._work.plan(number), time.monotonic(), -60.0
        while ownership.is_alive(plan.folder, *(found := ownership.find(plan.folder))):
            if time.monotonic() - started > values.seconds(plan.args.startup_timeout):
                raise ConfigError(f"Another process is running this same step, as {plan.name}. End it, or wait for it.")
            if time.monotonic() - told_at >= 60:
                told_at = time.monotonic()
                _log.info("Waiting: another process is running this same step, as %s.", plan.name)
            time.sleep(0.5)
        return found[0]
