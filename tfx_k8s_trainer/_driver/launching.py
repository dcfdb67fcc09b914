"""Gets workers for a run that the driver owns: adopts those that are alive, or else starts new ones.

`run` calls `train`, which builds a supervisor around the backend and returns its outcome.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
import posixpath

from tfx_k8s_trainer import __version__, _debug, _storage
from tfx_k8s_trainer._backends import Backend, Found
from tfx_k8s_trainer._backends.plan import Plan, digest
from tfx_k8s_trainer._config import values
from tfx_k8s_trainer._driver import access, controller, ownership
from tfx_k8s_trainer._driver.controller import Limits
from tfx_k8s_trainer._driver.run_recorder import RunRecorder
from tfx_k8s_trainer._driver.run_store import FolderRunStore, QueueInbox
from tfx_k8s_trainer._driver.supervisor import Observer, RunOutcome, RunStore, Supervisor, new_launch_name
from tfx_k8s_trainer._errors import ConfigError
from tfx_k8s_trainer._protocol import codec, folder
from tfx_k8s_trainer._protocol.folder import LaunchToken, RunFolder
from tfx_k8s_trainer._protocol.group_status import RunResult

_log = logging.getLogger(__name__)


def supervisor(
    plan: Plan, backend: Backend, run_store: RunStore, observer: Observer, **other_limits: float
) -> Supervisor:
    args = plan.args
    limits = Limits(
        budgets=plan.budgets,
        startup=values.seconds(args.startup_timeout),
        total=values.seconds(args.timeout) if args.timeout else math.inf,
        grace=backend.grace_seconds,
        trouble=controller.TROUBLE_SECONDS,
        min_workers=args.min_workers,
        is_indivisible=bool(plan.tpu) and plan.size > 1 and args.backend != "local",
    )
    limits = dataclasses.replace(limits, **other_limits)  # type: ignore[arg-type]
    new_launch, new_inbox = functools.partial(backend.launch, plan), functools.partial(QueueInbox, plan.size)
    return Supervisor(plan.size, limits, new_launch, new_inbox, run_store, observer, backend.step_down)


def check_neighbours(plan: Plan, found: list[Found]) -> list[str]:
    """Raises if another run writes this run's checkpoints. Returns warnings of runs that have no driver."""
    others = {each.run: each for each in found if each.run != plan.name}.values()
    for other in others:
        if other.checkpoint_key == plan.checkpoint_key:
            raise ConfigError(
                f"The run {other.run} is still writing to {plan.checkpoint_dir}, and two writers would spoil it. "
                f"Wait for it, end it with `tfx-k8s-trainer stop {other.run}`, or choose another checkpoint_dir."
            )
    warnings = []
    for other in others:
        with _debug.swallowed(OSError):
            is_sibling = posixpath.dirname(other.run_dir) == posixpath.dirname(plan.run_dir)
            if is_sibling and not ownership.seems_alive(ownership.find(RunFolder(other.run_dir))[1]):
                why = "its inputs, code or arguments differ" if plan.args.resume else "resume is false"
                warnings.append(
                    f"The earlier run {other.run} still holds machines, with nobody attached. It is not taken over, as "
                    f"{why}. End it with `tfx-k8s-trainer stop {other.run}`, or orphan_timeout will."
                )
    return warnings


def train(
    plan: Plan, code: bytes, backend: Backend, found: list[Found], run_store: FolderRunStore, recorder: RunRecorder
) -> RunOutcome:
    plan = dataclasses.replace(plan, key=access.key_of(plan.folder))
    supervising = supervisor(plan, backend, run_store, recorder)
    arguments = {name: value for name, value in plan.args if name != "resume"}
    shape = digest([__version__, codec.VERSION, arguments, plan.budgets])  # the run's name vouches for its task
    launches, last = [each for each in found if each.run == plan.name], run_store.last_group_status()
    earlier = folder.read(LaunchToken, plan.folder.launch_token) if launches else None
    has_ended = last is not None and earlier is not None and (last.launch, last.phase) == (earlier.launch, "ended")
    if (
        earlier
        and earlier.shape == shape
        and not has_ended
        and [(earlier.launch, True)] == [it[1:3] for it in launches]
    ):
        at = f", at step {last.steps.last:,}" if last and last.steps else ""
        _log.info("Adopting %s, whose workers have gone on with nobody attached%s.", plan.name, at)
        return supervising.run(earlier, adopt=True)
    for each in launches:
        _log.info("Replacing the earlier workers of %s, which have ended or were made from other arguments.", plan.name)
        supervising.retire(earlier if earlier and earlier.launch == each.launch else LaunchToken(each.launch))
    if launches and (result := folder.read(RunResult, plan.folder.result)):  # they finished meanwhile
        return RunOutcome(result)
    number = recorder.begin_afresh(run_store.last_group_status() if launches or last else None)
    _storage.write(plan.folder.code, code)
    access.open_to_workers(plan, backend.workers_are_this_user)
    recorder.save()
    where = f"in namespace {recorder.record.namespace}" if recorder.record.namespace else "on this machine"
    size = f"{plan.args.min_workers} to {plan.size}" if plan.args.min_workers else plan.size
    _log.info("Starting %s: %s %s worker(s) %s.", plan.name, size, plan.args.framework, where)
    if number > 1:
        _log.info("This work was begun before; resuming it from %s.", plan.checkpoint_dir)
    # Two runs that start together have each found the other absent.
    check_again = (lambda: check_neighbours(plan, backend.find())) if plan.args.checkpoint_dir else None
    return supervising.run(LaunchToken(new_launch_name(), number, (), shape), once_started=check_again)
