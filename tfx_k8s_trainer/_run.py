"""One run from plan to published model."""

from __future__ import annotations

import logging
import time

from tfx_k8s_trainer import _publish
from tfx_k8s_trainer._backends import Backend
from tfx_k8s_trainer._config.values import describe_duration
from tfx_k8s_trainer._errors import ConfigError, TrainingError
from tfx_k8s_trainer._plan import Plan
from tfx_k8s_trainer._pod.layout import Ticket
from tfx_k8s_trainer._record import RunRecord
from tfx_k8s_trainer._supervisor import display
from tfx_k8s_trainer._supervisor.interruption import Interrupted, interruptible
from tfx_k8s_trainer._supervisor.journal import Journal
from tfx_k8s_trainer._supervisor.loop import StoppedError, Supervisor
from tfx_k8s_trainer._supervisor.verdict import REPLACED

_log = logging.getLogger(__name__)


def train(plan: Plan, code: bytes, model_dir: str, model_run_dir: str) -> RunRecord:
    """Raises ConfigError before anything is created, and TrainingError after."""
    with display.shown() as shown:
        journal = Journal(plan, shown)
        try:
            with interruptible():
                ticket = _train(plan, code, journal)
            _publish.model(plan, ticket, model_dir)
        except BaseException as error:
            stopped = isinstance(error, Interrupted | StoppedError)
            text = str(error)
            if isinstance(error, Interrupted):
                text = f"Training was stopped by {error}.\nLogs and report: {plan.run_dir}/"
            if journal.record.attempts and journal.is_ours():
                journal.finish("stopped" if stopped else "failed", text)
                _publish.report(plan, journal.record)
            if stopped:
                raise TrainingError(text) from None
            raise
        journal.finish("succeeded")
        _publish.report(plan, journal.record)
        _publish.evidence(plan, journal.record, model_run_dir)
        took = describe_duration(time.time() - journal.record.started)
        _log.info("%s", f"Trained in {took}. {display.describe_metrics(journal.record)}".strip())
        return journal.record


def _train(plan: Plan, code: bytes, journal: Journal) -> Ticket:
    backend = _backend(plan)
    try:
        journal.record.namespace, journal.record.image = backend.prepare(journal.warn)
        try:
            journal.take_ownership()
            backend.evict_earlier_run()
            journal.open(code)
        except OSError as error:
            raise ConfigError(f"Cannot write to {plan.run_dir}: {error}. Check the pipeline root.") from error
        where = f"in namespace {journal.record.namespace}" if journal.record.namespace else "on this machine"
        _log.info("Starting %s: %d %s worker(s) %s.", plan.name, plan.size, plan.args.framework, where)
        ticket = Supervisor(plan, backend, journal).run()
    finally:
        backend.close()
    if not journal.is_ours():
        raise StoppedError(REPLACED.reason)
    return ticket


def _backend(plan: Plan) -> Backend:
    # Imported on demand: the Kubernetes client is slow to load.
    if plan.args.backend == "local":
        from tfx_k8s_trainer._backends.local import LocalBackend

        return LocalBackend(plan)
    from tfx_k8s_trainer._backends.kubernetes.backend import KubernetesBackend

    return KubernetesBackend(plan)
