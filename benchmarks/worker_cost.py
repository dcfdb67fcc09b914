"""What agent, hub and rank add to a bare `python` that runs the same function, from spawn to exit."""

import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness import without_executor
from benchmarks.harness.session import Figures, Session
from benchmarks.harness.tables import Target, column, table
from benchmarks.harness.trial import Trial
from tfx_k8s_trainer._backends import archive
from tfx_k8s_trainer._pod import briefing, user_code
from tfx_k8s_trainer._pod.layout import RunFolder

_ROWS = {
    "seconds": ("Spawn to exit, s", Target("under", 0.15, " s")),
    "until returned": ("Spawn until `run_fn` has returned, s", None),
    "megabytes": ("Memory, MB", Target("under", 25, " MB")),
    "summed RSS": ("Sum of resident sets, MB", None),
}


def measure(session: Session) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        results = session.in_turn({"ours": lambda: _worker(Path(folder)), "bare": lambda: _bare(Path(folder))}, 9)
    rows = []
    for key, (title, target) in _ROWS.items():
        own, bare = (column(side, key) for side in results.values())
        added = statistics.median(mine - other for mine, other in zip(own, bare, strict=True))
        figures = (f"{value:.3g}" for value in (statistics.median(own), statistics.median(bare), added))
        rows.append([title, *figures, *(target.cells(added) if target else ["", ""])])
    yield table(["Measure", "Worker 0", "Bare `python`", "Added", "Target", "Met"], rows)
    yield (
        "Memory is read inside `run_fn`: the anonymous pages of every process, plus the mapped files of the one that "
        "has most. The processes share those files, and the sum of resident sets counts them twice."
    )


def _bare(parent: Path) -> Figures:
    trial = Trial(parent, "own_memory", "tensorflow", 1, has_agent=False)
    return _figures(trial, *_timed(trial.by_hand()))


def _worker(parent: Path) -> Figures:
    trial = Trial(parent, "own_memory", "tensorflow", 1, has_agent=True)
    task = briefing.Task(trial.workload, "run_fn", {}, json.dumps(trial.config), [])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        brief = without_executor.prepare(trial.folder / "run", task, 1, listener.getsockname()[1])
        run_folder, agent = RunFolder(brief.run_dir), trial.folder / briefing.ARCHIVE_FILE
        agent.write_bytes(archive.build())
        (trial.folder / briefing.BRIEFING_FILE).write_bytes(brief.encode())
        with zipfile.ZipFile(run_folder.code, "w") as code:
            for name in (f"{trial.workload}.py", "marking.py"):
                code.write(trial.code / name, f"{user_code.BESIDE}/{name}")
        (scratch := trial.folder / "scratch").mkdir()
        variables = {
            briefing.INDEX_VARIABLE: "0",
            briefing.OFFSET_VARIABLE: "0",
            briefing.SCRATCH_VARIABLE: str(scratch),
            briefing.TERMINATION_VARIABLE: str(scratch / "termination"),
            briefing.LISTENER_VARIABLE: str(listener.fileno()),
        }
        times = _timed([str(agent)], env={**os.environ, **variables}, pass_fds=[listener.fileno()])
    without_executor.check_success(brief)
    trial.model = Path(run_folder.model(without_executor.TICKET))
    return _figures(trial, *times)


def _timed(arguments: list[str], **options: Any) -> tuple[float, float]:
    spawned = time.time()
    with subprocess.Popen(
        [sys.executable, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
        **options,
    ) as process:
        limit = threading.Timer(60, process.kill)  # wait(timeout) polls, which would round the time up
        limit.start()
        code, exited = process.wait(), time.time()
        limit.cancel()
    if code:
        raise RuntimeError(f"{arguments[0]} exited with {code}.")
    return spawned, exited


def _figures(trial: Trial, spawned: float, exited: float) -> Figures:
    marks = trial.marks()
    return {"seconds": exited - spawned, "until returned": marks.pop("run_fn returned") - spawned, **marks}
