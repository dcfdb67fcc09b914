"""Moves a run's results from the run folder to its outputs."""

from __future__ import annotations

import logging

from tfx_k8s_trainer import _report, _storage
from tfx_k8s_trainer._errors import TrainingError
from tfx_k8s_trainer._plan import Plan, is_within
from tfx_k8s_trainer._pod import logfile
from tfx_k8s_trainer._pod.layout import SERVING_FOLDER, Ticket
from tfx_k8s_trainer._record import RunRecord

_log = logging.getLogger(__name__)


def model(plan: Plan, ticket: Ticket, target: str) -> None:
    staged = plan.folder.model(ticket)
    saved = (name for name in _storage.list_files(staged) if is_within(name, SERVING_FOLDER))
    if not any(_storage.size(_storage.join(staged, name)) for name in saved):
        raise TrainingError(
            "run_fn returned without saving a model. Save it to fn_args.serving_model_dir, on rank 0 at least.\n"
            f"Logs and report: {plan.run_dir}/"
        )
    try:
        _storage.remove(target)  # a retried step may find half of an earlier copy
        _storage.move_contents(staged, target)
    except BaseException as error:
        _storage.remove(target)
        if isinstance(error, OSError):
            raise TrainingError(f"The model was trained, but cannot be moved from {staged}: {error}") from error
        raise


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
        _storage.move_contents(folder.model_run, target)
        _storage.write(_storage.join(target, "run.json"), record.encode())
        folders = [folder.logs(attempt.number) for attempt in record.attempts]
        logs = [log for each in folders for log in _storage.glob(_storage.join(each, "*.log"))]
        _storage.for_each(copy_log, logs)
        if _storage.exists(folder.report):
            _storage.copy(folder.report, _storage.join(target, "report.html"))
    except OSError as error:
        _log.warning("ModelRun is incomplete (%s). The rest is in %s.", error, plan.run_dir)
