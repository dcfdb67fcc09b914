"""Fails a rank whose framework sees none of the accelerators that its worker was promised.

Asking a framework starts its runtime, after which variables such as XLA_FLAGS no longer count. So it is asked only once
the program has computed with it, has taken a step, or has returned.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping

from tfx_k8s_trainer import _frameworks
from tfx_k8s_trainer._protocol.causes import Failure
from tfx_k8s_trainer._protocol.job_spec import JobSpec
from tfx_k8s_trainer._runtime.shared import devices


class AcceleratorCheck:
    def __init__(self, job_spec: JobSpec, worker: int, given: Mapping[str, str], fail: Callable[[Failure], None]):
        """`given` are the variables that the rank began with."""
        self._job_spec = job_spec
        self._worker = worker
        self._given = given
        self._fail = fail
        self._pid = os.getpid()

    def start(self) -> None:
        if devices.promised(self._job_spec, self._worker, self._given):
            # A program may train with PyTorch though it names another framework, or none.
            for name in dict.fromkeys([self._job_spec.framework, "pytorch"]):
                _frameworks.load(name).after_first_use(self.check)

    def check(self) -> None:
        kind = self._promised()
        if kind is None or os.getpid() != self._pid:
            return
        blind = []
        # JAX is last of the others, as asking it takes the devices.
        for name in dict.fromkeys([self._job_spec.framework, *reversed(_frameworks.names())]):
            count = _frameworks.load(name).count_accelerators(kind)
            if count:
                return
            if count == 0:
                blind.append(name)
        if blind:
            cure = f"Use a build of it that supports them. {devices.CPU_INSTEAD[kind]}"
            self._fail(Failure("setup", f"was promised {kind.upper()}s, and {blind[0]} sees none", cure=cure))

    def _promised(self) -> str | None:
        """A program that chooses the CPU through a variable means it, as if that were in `env`."""
        set_by_program = [name for name, value in os.environ.copy().items() if self._given.get(name) != value]
        job_spec = self._job_spec._replace(user_variables=(*self._job_spec.user_variables, *set_by_program))
        return devices.promised(job_spec, self._worker, os.environ)
