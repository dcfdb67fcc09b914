"""Runs a function in a fresh process that has TFX imported, as a pipeline has when its Trainer starts.

So every `Do()` is the first of its process, and gains nothing from what an earlier one cached.
"""

import contextlib
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tfx.v1", "tfx_k8s_trainer.executor"])


class ChildError(Exception):
    """The function raised; the message starts with the name of its exception."""


class ChildDiedError(ChildError):
    """The process ended without a result."""


class Child:
    def __init__(self, function: Callable[..., Any], *arguments: Any, log: Path, kubeconfig: Path | None) -> None:
        self._results, theirs = _CONTEXT.Pipe(duplex=False)
        process = _CONTEXT.Process(target=_run, args=(function, arguments, log, kubeconfig, theirs), daemon=True)
        with theirs:
            process.start()
        assert process.pid
        self.pid = process.pid

    def has_ended(self, within: float = 0) -> bool:
        return self._results.poll(within)

    def signal(self, number: int) -> None:
        if not self.has_ended():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def result(self, timeout: float = 600) -> Any:
        """Call it once."""
        if not self.has_ended(timeout):
            self.signal(signal.SIGKILL)
            raise TimeoutError(f"No result within {timeout:g} s.")
        try:
            value, error = self._results.recv()
        except EOFError:
            raise ChildDiedError("The process died.") from None
        if error:
            raise ChildError(error)
        return value


def _run(
    function: Callable[..., Any], arguments: tuple[Any, ...], log: Path, kubeconfig: Path | None, results: Connection
) -> None:
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ["KUBECONFIG"] = str(kubeconfig or log.with_name("no-kubeconfig"))  # never the developer's own
    os.environ.pop("TFX_K8S_TRAINER_CONFIG", None)
    try:
        results.send((function(*arguments), ""))
    except Exception as error:
        traceback.print_exc()
        results.send((None, f"{type(error).__name__}: {error}"))
