"""A worker from start to exit: the hub if it is worker 0, the agent, and the termination message."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import threading

from tfx_k8s_trainer._pod import arrival
from tfx_k8s_trainer._pod import briefing as briefings
from tfx_k8s_trainer._pod.agent import Agent
from tfx_k8s_trainer._pod.console import Console
from tfx_k8s_trainer._pod.failure import Failure, SetupError
from tfx_k8s_trainer._pod.group import EXIT_SECONDS


def run_worker(archive: str) -> int:
    """Exit code 0 means that the hub knows all there is to know, whether or not training went well."""
    briefing = briefings.load(os.path.dirname(archive))
    worker = int(os.environ[briefings.OFFSET_VARIABLE]) + int(os.environ[briefings.INDEX_VARIABLE])
    scratch, console = os.environ[briefings.SCRATCH_VARIABLE], Console()
    if briefing.local:
        threading.Thread(target=_die_with_executor, args=(os.path.dirname(archive),), daemon=True).start()
    else:
        _make_a_home(scratch)
    try:
        failure = _train(briefing, worker, archive, scratch, console)
    except SetupError as error:
        failure = error.failure(worker)
    if failure:
        console.write(f"Worker {failure.worker} {failure.summary}. {failure.cure}")
        with contextlib.suppress(OSError), open(os.environ[briefings.TERMINATION_VARIABLE], "w") as message:
            json.dump(failure._replace(summary=failure.summary[:1000]), message)  # Kubernetes keeps 4 KB
    console.drain(timeout=5)
    return 1 if failure else 0


def _train(briefing: briefings.Briefing, worker: int, archive: str, scratch: str, console: Console) -> Failure | None:
    agent = Agent(briefing, worker, archive, scratch, console)
    if worker:
        arrival.read_ticket(briefing)
        return agent.run()
    from tfx_k8s_trainer._pod.hub import Hub

    hub = Hub(briefing, arrival.claim_attempt(briefing, console.write), console)
    hub.start()
    failure = agent.run()
    hub.join(2 * EXIT_SECONDS)
    return failure


def _die_with_executor(folder: str) -> None:
    """The executor holds the other end of standard input, which closes however it ends."""
    while os.read(0, 1):
        pass
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def _make_a_home(scratch: str) -> None:
    """Keras and PyTorch fail for a user that the image does not know."""
    if not os.access(os.path.expanduser("~"), os.W_OK):
        os.environ["HOME"] = scratch
    if os.geteuid():
        os.environ.setdefault("USER", "worker")
