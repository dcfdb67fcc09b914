"""Kills a process during its saves, and breaks the storage at each call of a restore, in each framework's format.

Every restore must give the state of an undisturbed twin or an error, and no whole checkpoint may be lost.
Each framework runs in a process of its own, which imports it and then forks a child for each attempt.
"""

import argparse
import collections
import errno
import hashlib
import importlib
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness.session import Session
from benchmarks.harness.tables import table
from tfx_k8s_trainer import _storage, worker
from tfx_k8s_trainer.worker import _context
from tfx_k8s_trainer.worker._checkpoints import series

WIDTH = 256
FAULTS = ("an I/O error", "a missing file", "a lost mount")
Say = Callable[..., None]


class Model(NamedTuple):
    state: Any
    learn: Callable[[Any], Any]
    weights: Callable[[Any], Any]

    def digest(self, state: Any) -> str:
        return hashlib.sha256(np.asarray(self.weights(state)).tobytes()).hexdigest()


def pytorch_model() -> Model:
    import torch

    torch.manual_seed(0)
    layer = torch.nn.Linear(WIDTH, WIDTH)
    optimizer = torch.optim.Adam(layer.parameters())

    def learn(state: Any) -> Any:
        optimizer.zero_grad()
        layer(torch.ones(WIDTH)).square().sum().backward()
        optimizer.step()
        return state

    return Model({"model": layer, "optimizer": optimizer}, learn, lambda state: layer.weight.detach())


def jax_model() -> Model:
    import jax.numpy as jnp

    def learn(state: Any) -> Any:
        speed = 0.9 * state["speed"] - 0.001 * state["weights"]
        return {"weights": state["weights"] + speed, "speed": speed}

    weights = jnp.asarray(np.random.default_rng(0).random((WIDTH, WIDTH), np.float32))
    return Model({"weights": weights, "speed": 0 * weights}, learn, lambda state: state["weights"])


def tensorflow_model() -> Model:
    import tensorflow as tf

    weights = tf.Variable(np.random.default_rng(0).random((WIDTH, WIDTH), np.float32))
    speed = tf.Variable(0 * weights)

    def learn(state: Any) -> Any:
        speed.assign(0.9 * speed - 0.001 * weights)
        weights.assign_add(speed)
        return state

    return Model({"weights": weights, "speed": speed}, learn, lambda state: weights.numpy())


MODELS = {"pytorch": pytorch_model, "jax": jax_model, "tensorflow": tensorflow_model}
LIBRARIES = {
    "pytorch": ("torch._dynamo", "torch.distributed.checkpoint"),
    "jax": ("orbax.checkpoint",),
    "tensorflow": ("tensorflow",),
}


def measure(session: Session) -> Iterator[str]:
    rows = []
    for framework in MODELS:
        command = [sys.executable, "-m", __name__, framework, "--kills", "2" if session.smoke else "200"]
        counts = json.loads(subprocess.check_output(command).splitlines()[-1])
        rows.append([framework, *map(str, counts.values())])
    yield table(["Format", *counts], rows)


class Child:
    """A forked process. What it says arrives as lists."""

    def __init__(self, work: Callable[..., None], *arguments: Any) -> None:
        reading, writing = os.pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                work(lambda *words: os.write(writing, json.dumps(words).encode() + b"\n"), *arguments)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        os.close(writing)
        self._lines = os.fdopen(reading)

    def hear(self) -> list[Any]:
        line = self._lines.readline()
        assert line, "the child has failed"
        return list(json.loads(line))

    def finish(self, code: int = 0) -> list[list[Any]]:
        with self._lines:
            said = [json.loads(line) for line in self._lines]
        assert os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1]) == code, "the child has failed"
        return said


def new_attempt(folder: str, attempt: int = 1) -> worker.Checkpoints:
    _context.amend(rank=0, world_size=1, local_rank=0, attempt=attempt, checkpoint_dir=folder)
    return worker.Checkpoints()


def train(say: Say, make: Callable[[], Model], folder: str, steps: int) -> None:
    """Saves after each step."""
    model = make()
    checkpoints = new_attempt(folder)
    state, done = checkpoints.restore(model.state)
    say("restored", done, model.digest(state))
    for step in range(done + 1, done + 1 + steps):
        state = model.learn(state)
        say("saving", step)
        started = time.monotonic()
        checkpoints.save(step, state)
        checkpoints.wait()
        say("saved", step, model.digest(state), time.monotonic() - started)


def train_twin(say: Say, make: Callable[[], Model], steps: int) -> None:
    model = make()
    state = model.state
    for _ in range(steps + 1):
        say(model.digest(state))
        state = model.learn(state)


def kill_during_saves(make: Callable[[], Model], folder: str, kills: int, seed: int) -> dict[str, int]:
    """Half of the kills are aimed at a process's first save, which also removes what the last kill has left."""
    chance = random.Random(seed)
    saves = [words for words in Child(train, make, folder, 2).finish() if words[0] == "saved"]
    seconds = [words[3] for words in saves]
    seen: list[list[Any]] = []
    whole = 2
    landed = 0
    while landed < kills:
        child = Child(train, make, folder, 10**6)
        target = chance.randrange(2)
        said = [child.hear() for _ in range(2 + 2 * target)]
        time.sleep(chance.uniform(0, seconds[target]))
        os.kill(child.pid, signal.SIGKILL)
        said += child.finish(-signal.SIGKILL)
        assert said[0][1] >= whole, f"step {whole} was whole, and step {said[0][1]} was restored"
        landed += said[-1][0] == "saving"
        seen += [words for words in said if words[0] != "saving"]
        whole = seen[-1][1]
    last = Child(train, make, folder, 1).finish()
    assert last[0][1] >= whole, f"step {whole} was whole, and step {last[0][1]} was restored"
    seen += [last[0], last[-1]]
    twin = [digest for (digest,) in Child(train_twin, make, seen[-1][1]).finish()]
    assert len(set(twin)) == len(twin), "the model must change with each step"
    for what, step, digest, *_ in seen:
        assert digest == twin[step], f"the state that was {what} at step {step} is not the twin's"
    assert len(os.listdir(folder)) == 4, f"more than two checkpoints are left: {os.listdir(folder)}"
    return {"Kills in a save": landed, "Restores equal to the twin": sum(words[0] == "restored" for words in seen)}


class FaultyStorage:
    """Counts Python's uses of a folder, and breaks one. A lost mount stays away, and so reaches native code too."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._fault = ""
        self._at = -1
        self._calls = itertools.count()
        self._lock = threading.Lock()
        self.has_struck = False
        size = _storage.size

        def counted_size(path: str) -> int:
            self._on_event("open", (path,))
            return size(path)

        _storage.size = counted_size  # stat has no audit event
        sys.addaudithook(self._on_event)

    def arm(self, fault: str, at: int) -> None:
        self._fault = fault
        self._at = at
        self._calls = itertools.count()
        self.has_struck = False

    def mend(self) -> None:
        self._at = -1
        if os.path.exists(f"{self._folder}-away"):
            os.rename(f"{self._folder}-away", self._folder)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("open", "os.listdir", "os.scandir") or not str(arguments[0]).startswith(self._folder):
            return
        with self._lock:
            if next(self._calls) != self._at:
                return
            self.has_struck = True
        if self._fault == "a lost mount":
            os.rename(self._folder, f"{self._folder}-away")
        else:
            code = errno.EIO if self._fault == "an I/O error" else errno.ENOENT
            raise OSError(code, os.strerror(code), str(arguments[0]))


def restore_under_faults(say: Say, make: Callable[[], Model], folder: str) -> None:
    series.OUTAGE_SECONDS = 0.04
    storage = FaultyStorage(folder)
    attempts = itertools.count(1)
    for fault in FAULTS:
        for call in itertools.count():
            model = make()
            storage.arm(fault, call)
            try:
                state, step = new_attempt(folder, next(attempts)).restore(model.state)
                outcome = [step, model.digest(state)]
            except Exception as error:
                outcome = [str(error)]
            storage.mend()
            if not storage.has_struck:
                break
            say(f"{fault} at call {call}", *outcome)


def break_restores(make: Callable[[], Model], folder: str) -> dict[str, int]:
    def contents() -> dict[Path, bytes]:
        return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}

    Child(train, make, folder, 2).finish()
    (expected,) = Child(train_twin, make, 2).finish()[-1]
    before = contents()
    counts: collections.Counter[str] = collections.Counter()
    for fault, *outcome in Child(restore_under_faults, make, folder).finish():
        # A clear error names the folder, and blames neither the checkpoint nor the model.
        text = str(outcome[0])
        is_clear_error = text.startswith("Cannot read the checkpoint") and folder in text
        assert is_clear_error or outcome == [2, expected], f"{fault} gave {outcome}"
        counts["errors" if is_clear_error else "twins"] += 1
    assert contents() == before, "a restore has changed the checkpoints"
    return {"Faults in a restore": counts.total(), "Outlasted": counts["twins"], "Clear errors": counts["errors"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=MODELS)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for library in LIBRARIES[options.framework]:
        importlib.import_module(library)
    make = MODELS[options.framework]
    with tempfile.TemporaryDirectory() as root:
        tempfile.tempdir = root  # a killed child leaves its temporary files
        counts = break_restores(make, tempfile.mkdtemp())
        counts = kill_during_saves(make, tempfile.mkdtemp(), options.kills, options.seed) | counts
    print(json.dumps(counts))


if __name__ == "__main__":
    main()
