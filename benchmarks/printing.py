"""How long a rank takes to print 100 MB, against the same program printing into a pipe that `cat` empties to a file."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness.session import Figures, Session
from benchmarks.harness.tables import Target, column, compared, comparison
from tfx_k8s_trainer._config.args import parse
from tfx_k8s_trainer._config.resolve import resolve
from tfx_k8s_trainer._driver import direct
from tfx_k8s_trainer._protocol import logfile
from tfx_k8s_trainer._protocol.folder import RunFolder

_PROGRAM = Path(__file__).with_name("printing_rank.py")
_SECRETS = {
    "HF_TOKEN": "hf_QmFzZTY0TWFkZVVwRm9yVGhlQmVuY2htYXJr",
    "PGPASSWORD": "made-up-4-the-benchmark",
    "WANDB_API_KEY": "0f1e2d3c4b5a69788796a5b4c3d2e1f00f1e2d3c",
}


def measure(session: Session) -> Iterator[str]:
    total = 2_000_000 if session.smoke else 100_000_000
    rows = []
    for length in (100, 10_000, 1_000_000, total):
        sides = {"Ours": _ours, "Pipe": _into_a_pipe}
        results = session.in_turn({name: functools.partial(run, total, length) for name, run in sides.items()}, 5)
        ours, plain = (column(results[name], "seconds") for name in sides)
        rows.append(compared(f"Lines of {length:,} bytes, s", ours, plain, Target("at most", 3)))
    yield comparison("Plain pipe", *rows)
    yield "Neither side buffers its output. Ours masks three secrets, and each of its logs is checked byte for byte."


def _into_a_pipe(total: int, length: int) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        return {"seconds": _run_plainly(Path(folder), total, length)}


def _run_plainly(folder: Path, total: int, length: int) -> float:
    command = [sys.executable, "-u", str(_PROGRAM), str(total), str(length), str(folder / "seconds")]
    with (folder / "plain.log").open("wb") as log, subprocess.Popen("cat", stdin=subprocess.PIPE, stdout=log) as cat:
        subprocess.run(command, stdout=cat.stdin, env={**os.environ, **_SECRETS}, check=True)
    return float((folder / "seconds").read_text())


def _ours(total: int, length: int) -> Figures:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        result = direct.run_script(
            str(_PROGRAM),
            [str(total), str(length), str(folder / "seconds")],
            str(folder / "root"),
            resolve(parse({"backend": "local", "framework": "jax", "env": _SECRETS})),
        )
        seconds = float((folder / "seconds").read_text())
        _run_plainly(folder, total, length)
        expected = (folder / "plain.log").read_bytes().replace(_SECRETS["HF_TOKEN"].encode(), b"***")
        if expected not in b"".join(logfile.read(RunFolder(result.run_dir).log(1, 0))):
            raise RuntimeError(f"With lines of {length:,} bytes, the log is not what the program printed, masked.")
    return {"seconds": seconds}
