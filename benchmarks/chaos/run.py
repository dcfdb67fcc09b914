"""Runs one pipeline with ML Metadata, injects the faults of its scenario, and has `judge` check the outcome."""

import contextlib
import dataclasses
import json
import shutil
import signal
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from benchmarks.chaos import judge, workload
from benchmarks.chaos.injection import RUN_VARIABLE, Injector
from benchmarks.chaos.judge import Blow
from benchmarks.chaos.schedule import WORKERS, Fault, Scenario
from benchmarks.harness.child import Child, ChildDiedError
from dev.cluster.client import Namespace
from dev.cluster.local import LocalCluster
from dev.cluster.waiting import wait_for
from tests.support.training import Training
from tfx_k8s_trainer._driver import ownership
from tfx_k8s_trainer._protocol.folder import RunFolder

T = TypeVar("T")
HANG, LEAK, WRONG_VERDICT, PARTIAL_MODEL = FINDINGS = ("hangs", "leaked objects", "wrong verdicts", "partial models")
STALL_SECONDS = 10
_TIMEOUT_SECONDS = 180  # longer than a lost node and the longest back-off together
_DRIVER_SIGNALS = {"terminate-driver": signal.SIGTERM, "kill-driver": signal.SIGKILL}


@dataclasses.dataclass
class Result:
    scenario: Scenario
    blows: list[Blow] = dataclasses.field(default_factory=list)
    findings: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    outcomes: list[str] = dataclasses.field(default_factory=list)
    seconds_to_error: float | None = None
    evidence: Path | None = None


class _StepEndedError(Exception):
    """There is nothing left to put a fault into."""


class _HangError(Exception):
    pass


def perform(cluster: LocalCluster, scenario: Scenario, evidence: Path) -> Result:
    with cluster.namespace() as namespace:
        run = _Run(cluster, namespace, scenario)
        result = run.perform()
        if result.findings:
            result.evidence = Path(shutil.copytree(namespace.root, evidence / namespace.name))
            (result.evidence / "faults.json").write_text(json.dumps(dataclasses.asdict(result), indent=1, default=str))
            objects = namespace.kubectl("get", "jobs,pods,services,events", "--output=yaml", check=False)
            (result.evidence / "objects.yaml").write_text(objects)
        return result


def _run_step(training: Training) -> tuple[str, float]:
    """The error, if any, and when the pipeline ended."""
    try:
        training.run()
    except Exception as error:
        return f"{type(error).__name__}: {error}", time.time()
    return "", time.time()


class _Run:
    def __init__(self, cluster: LocalCluster, namespace: Namespace, scenario: Scenario) -> None:
        budget = 10 if scenario.may_restart else 0
        args = {
            **namespace.args,
            "orphan_timeout": "10m",
            "num_workers": WORKERS,
            "framework": scenario.framework or "pytorch",
            "memory_per_worker": None if scenario.framework else "200Mi",
            "min_workers": WORKERS - 1 if scenario.is_elastic else None,
            "max_restarts": budget,
            "max_preemptions": budget,
            "env": {RUN_VARIABLE: namespace.name, "CHAOS_FRAMEWORK": scenario.framework},
        }
        if any(fault.kind.name == "stall" for fault in scenario.faults):
            args["stall_timeout"] = STALL_SECONDS
        self._namespace, self._injector, self._result = namespace, Injector(cluster, namespace), Result(scenario)
        library = {"pytorch": "torch"}.get(scenario.framework, scenario.framework or "os")
        self._training = Training(namespace.root, args, f"import {library}\n{Path(workload.__file__).read_text()}")
        self._training.is_new_each_time = True
        self._control: Path = self._training.control
        self._doomed_groups: set[str] = set()
        self._step_result: tuple[str, float] | None = None

    def perform(self) -> Result:
        result, scenario = self._result, self._result.scenario
        self._start_step()
        try:
            with contextlib.suppress(_StepEndedError):
                for fault in scenario.faults:
                    self._inject(fault)
            if scenario.may_restart:
                (self._control / "finish").touch()
            if self._began_without_storage():
                self._start_step()
            self._judge(*self._await_step())
            self._look_for_leaks()
        except _HangError as hang:
            result.findings.append((HANG, str(hang)))
        finally:
            self._step.signal(signal.SIGKILL)
        return result

    def _start_step(self) -> None:
        log, self._step_result = self._namespace.root / "pipeline.log", None
        self._step = Child(_run_step, self._training, log=log, kubeconfig=self._namespace.kubeconfig)

    def _await_step(self) -> tuple[str, float]:
        if not self._step_result:
            if not self._step.has_ended(_TIMEOUT_SECONDS):
                raise _HangError(f"Waited {_TIMEOUT_SECONDS} s for the step to end.")
            try:
                self._step_result = self._step.result()
            except ChildDiedError:
                self._step_result = "its process died", time.time()
        return self._step_result

    def _began_without_storage(self) -> bool:
        """Such a step is rightly refused, and its user would run it again."""
        error, ended = self._await_step()
        outages = (blow for blow in self._result.blows if blow.fault.kind.name == "storage-outage")
        return error.startswith("ConfigError: Cannot use") and any(it.began < ended < it.ended + 3 for it in outages)

    def _wait(self, condition: Callable[[], T | None], what: str) -> T:
        def checked() -> T | None:
            has_ended = self._step.has_ended()
            if not (value := condition()) and has_ended:
                raise _StepEndedError
            return value

        try:
            return wait_for(checked, what, _TIMEOUT_SECONDS)
        except TimeoutError as error:
            raise _HangError(str(error)) from None

    def _phase(self) -> list[str]:
        """The latest group that began to train, and what it does."""
        path = self._control / "phase"
        return path.read_text().split() if path.exists() else ["", ""]

    def _inject(self, fault: Fault) -> None:
        def has_come() -> bool:
            group, phase = self._phase()
            return phase == fault.moment and group not in self._doomed_groups

        if fault.moment in ("saving", "publishing"):
            (self._control / "finish").touch()
        if fault.moment == "start-up":
            self._wait(lambda: self._injector.pod(fault.rank), "the first pods")
        elif fault.moment == "publishing":
            self._await_result()
        elif fault.moment != "restart":
            self._wait(has_come, f"a fresh group's {fault.moment}")
        time.sleep(fault.delay)
        if self._step.has_ended():
            raise _StepEndedError
        if fault.kind.outcome and not (self._result.scenario.is_elastic and fault.moment in ("start-up", "restart")):
            self._doomed_groups.add(self._phase()[0])
        if fault.kind.in_rank:
            self._order(fault)
        elif fault.kind.name in _DRIVER_SIGNALS:
            self._end_driver(fault)
        else:
            self._result.blows.append(
                self._wait(lambda: self._injector.strike(fault), f"a chance to {fault.kind.name}")
            )

    def _await_result(self) -> None:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while not any(self._training.root.glob("Trainer/runs/*/group/result.json")):
            if self._step.has_ended(0.01):
                raise _StepEndedError
            if time.monotonic() > deadline:
                raise _HangError(f"Waited {_TIMEOUT_SECONDS} s for a result.")

    def _order(self, fault: Fault) -> None:
        receipt = self._control / f"receipt-{uuid.uuid4().hex}"
        workload.write(self._control / f"order-{fault.rank}", f"{receipt.name} {fault.kind.name}")
        self._wait(receipt.exists, f"rank {fault.rank} to take its order")
        struck = float(receipt.read_text())
        self._result.blows.append(Blow(fault, struck, struck))

    def _end_driver(self, fault: Fault) -> None:
        owners = (ownership.find(RunFolder(str(it)))[1] for it in self._training.root.glob("Trainer/runs/*"))
        is_in_driver = any(owner and owner.pid == self._step.pid and not owner.has_let_go for owner in owners)
        began = time.time()
        self._step.signal(_DRIVER_SIGNALS[fault.kind.name])
        error, ended = self._await_step()
        self._result.blows.append(Blow(fault, began, ended))
        if self._training.artifacts("Model"):  # the signal came after the step had done its work
            self._step_result = "", ended
            raise _StepEndedError
        # Only before and after Do() may SIGTERM end the process outright.
        if (
            fault.kind.name == "terminate-driver"
            and is_in_driver
            and "stopped by SIGTERM" not in error
            and not self._has_succeeded()
        ):
            self._result.findings.append((WRONG_VERDICT, f"after SIGTERM the step ended with: {error}"))
        time.sleep(3 * fault.length)
        self._start_step()

    def _attempts(self) -> list[judge.Attempt]:
        records = (json.loads(path.read_text()) for path in self._training.root.glob("Trainer/runs/*/run.json"))
        return sorted((each for record in records for each in record["attempts"]), key=lambda each: each["started"])

    def _has_succeeded(self) -> bool:
        return any(attempt["outcome"] == "succeeded" for attempt in self._attempts())

    def _judge(self, error: str, ended: float) -> None:
        result, attempts = self._result, self._attempts()
        result.outcomes = [attempt["reason"] or attempt["outcome"] or "stopped" for attempt in attempts]
        wrong = list(judge.wrong_verdicts(attempts, result.blows, error, result.scenario.may_restart))
        goal = self._control / "goal"
        steps = int(goal.read_text()) if goal.exists() else None
        models = [Path(model.uri, "Format-Serving") for model in self._training.artifacts("Model")]
        flaws = [judge.flaw_of_model(model, steps) for model in models]
        if error:
            flaws += [f"{path} outlives a failed step" for path in self._training.root.glob("Trainer/model/*/*")]
            try:
                self._training.assert_failed()
            except AssertionError:
                wrong.append("the step failed, but ML Metadata does not show a failed execution without a model")
            if result.blows and not result.scenario.may_restart:
                result.seconds_to_error = ended - result.blows[0].began
        elif len(models) != 1:
            wrong.append(f"the step succeeded with {len(models)} models")
        result.findings += [(WRONG_VERDICT, text) for text in wrong] + [(PARTIAL_MODEL, it) for it in flaws if it]

    def _look_for_leaks(self) -> None:
        def remains() -> list[str]:
            objects = self._namespace.kubectl("get", "jobs,pods,services,secrets", "--output=name").split()
            return objects + [f"the {role} of worker {worker}" for _, worker, role in self._injector.processes()]

        with contextlib.suppress(TimeoutError):
            wait_for(lambda: not remains(), "an empty namespace", timeout=120)
            return
        self._result.findings += [(LEAK, name) for name in remains()]
