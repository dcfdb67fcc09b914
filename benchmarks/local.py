"""The local backend against torchrun and Ray Train: two PyTorch ranks and one all-reduce, start to finish."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import ours
from benchmarks.harness.session import Figures, Session
from benchmarks.harness.tables import Target, breakdown, column, compared, comparison
from benchmarks.harness.trial import Trial

# Some of Ray's servers listen on every interface, so it gets a network with loopback alone.
_OWN_NETWORK = ("unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")


def measure(session: Session) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:

        def trial() -> Trial:
            return Trial(Path(folder), "all_reduce_pytorch", "pytorch", workers=2)

        sides = {"Ours": _ours, "torchrun": torchrun, "Ray Train": _ray_train}
        results = session.in_turn({name: lambda run=run: run(trial()) for name, run in sides.items()}, rounds=3)
    seconds = {name: column(rounds, "returned") for name, rounds in results.items()}
    own = seconds.pop("Ours")
    rows = (compared(f"Against {name}, s", own, theirs, Target("under", 1)) for name, theirs in seconds.items())
    yield comparison("Peer", *rows)
    yield breakdown(results)
    yield "torchrun is timed as a whole command. Ray Train is timed from `ray.init()` until `fit()` returns."


def _ours(trial: Trial) -> Figures:
    return trial.timeline(*ours.run(trial, None))


def torchrun(trial: Trial, restarts: int = 0) -> Figures:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = [f"--nproc-per-node={trial.workers}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    if restarts:
        options += [
            f"--max-restarts={restarts}",
            "--local-addr=127.0.0.1",
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint=127.0.0.1:{port}",
        ]
    called = time.time()
    # In a store that is shared between attempts, restarted ranks find their peers' old addresses, and hang.
    unshared = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"} if restarts else {}
    _run(trial, [sys.executable, "-m", "torch.distributed.run", *options, *trial.by_hand()], **unshared)
    return trial.timeline(called, time.time())


def _ray_train(trial: Trial) -> Figures:
    run_ray(trial, "by_ray.py", trial.by_hand()[1:])
    marks = trial.marks()
    return {name: at for name, at in trial.timeline(marks["called"], marks["returned"]).items() if name != "called"}


def run_ray(trial: Trial, script: str, arguments: list[str], timeout: float = 120) -> None:
    with tempfile.TemporaryDirectory() as home:  # short, as it holds Unix sockets
        # Without this file Ray asks the clouds' metadata addresses where it is, even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        _run(
            trial,
            [*_OWN_NETWORK, sys.executable, str(trial.code / script), *arguments],
            timeout,
            HOME=home,
            RAY_TMPDIR=home,
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on any system, this makes loopback the node's address
            PYTHONPATH=str(trial.code),
        )


def _run(trial: Trial, command: list[str], timeout: float = 120, **variables: str) -> None:
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **variables}
    with trial.log.open("wb") as log:
        code = subprocess.run(command, env=environment, stdout=log, stderr=log, timeout=timeout, check=False).returncode
    if code:
        raise RuntimeError(f"{command} exited with {code}:\n{trial.log.read_text(errors='replace')[-3000:]}")
