"""Moves a run's results from the run folder to its outputs."""

from __future__ import annotations

import contextlib
import logging

from tfx_k8s_trainer import _report, _storage
from tfx_k8s_trainer._errors import TrainingError
from tfx_k8s_trainer._plan import Plan, is_within
from tfx_k8s_trainer._pod import logfile
from tfx_k8s_trainer._pod.layout import SERVING_FOLDER, RunFolder, Ticket
from tfx_k8s_trainer._record import RunRecord

_log = logging.getLogger(__name__)


def model(plan: Plan, ticket: Ticket, target: str) -> None:
    staged = plan.folder.model(ticket)
    files = _storage.list_files(staged)
    where = f"Logs and report: {plan.run_dir}/"
    if any(".orbax-checkpoint-tmp" in name for name in files):
        raise TrainingError(f"run_fn returned while orbax was still saving. Call wait_until_finished() first.\n{where}")
    if not any(_storage.size(_storage.join(staged, name)) for name in files if is_within(name, SERVING_FOLDER)):
        cure = "Save it to fn_args.serving_model_dir, on rank 0 at least."
        raise TrainingError(f"run_fn returned without saving a model. {cure}\n{where}")
    try:
        _storage.remove(target)  # a retried step may find half of an earlier copy
        _place_all(staged, target)
    except OSError as error:
        with contextlib.suppress(OSError):
            _storage.remove(target)
        raise TrainingError(f"The model was trained, but cannot be moved from {staged}: {error}") from error


def _place_all(source: str, target: str) -> None:
    for name in _storage.list_files(source):
        _storage.link_or_copy(_storage.join(source, name), _storage.join(target, name))


def report(plan: Plan, record: RunRecord) -> None:
    """It never fails a run, nor hides the error of a failed one."""
    try:
        _storage.write(plan.folder.report, _report.render(record, plan.folder))
    except Exception as error:
        _log.warning("Cannot write the report (%r). Try `tfx-k8s-trainer report %s`.", error, plan.run_dir)


def evidence(plan: Plan, record: RunRecord, target: str) -> None:
    """Fills ModelRun: what run_fn wrote there, the logs, the record and the report. It never fails a run."""
    folder = plan.folder

    def copy_log(path: str) -> None:
        with _storage.open_file(target.rstrip("/") + path.removeprefix(folder.path), "wb") as copy:
            for chunk in logfile.read(path):
                copy.write(chunk)

    try:
        _place_all(folder.model_run, target)
        _storage.write(RunFolder(target).record, record.encode())
        folders = [folder.logs(attempt.number) for attempt in record.attempts]
        logs = [log for each in folders for log in _storage.glob(_storage.join(each, "*.log"))]
        _storage.for_each(copy_log, logs)
        if _storage.exists(folder.report):
            _storage.copy(folder.report, RunFolder(target).report)
    except OSError as error:
        _log.warning("ModelRun is incomplete (%s). The rest is in %s.", error, plan.run_dir)
