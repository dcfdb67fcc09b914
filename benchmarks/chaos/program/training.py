"""The training loop of a chaos run, written as a user would: through `worker.Checkpoints` and `worker.batches`.

It trains until the file `finish` exists, and then saves its model slowly. The chief keeps a journal of the weights
after each step, for the judge. Between steps, a rank carries out the faults that it is ordered to.
"""

import contextlib
import ctypes
import functools
import hashlib
import json
import os
import sys
import time
from pathlib import Path

from tfx_k8s_trainer import worker

FEATURES = 6
HIDDEN_UNITS = 8
BATCH_SIZE = 60
DROPOUT = 0.2
CHECKPOINT_STEPS = 7
PARTS = [f"part-{index}" for index in range(6)]
_CHUNKS_IN_A_PART = 10
_STEPS_AFTER_FINISH = 10
_SECONDS_FOR_A_CHUNK = 0.12


def chunks(weights, part):
    """Bulk for the model, so that its save can be cut short. It follows from the weights."""
    seeds = (f"{weights} {part} {index}" for index in range(_CHUNKS_IN_A_PART))
    return [hashlib.shake_128(seed.encode()).digest(4096) for seed in seeds]


def write(path, text):
    draft = path.with_name(f".{os.urandom(6).hex()}")
    draft.write_text(text)
    draft.rename(path)


class FileGroup:
    """Ranks that meet through files. As in a real collective, they hang when one has died."""

    def __init__(self, folder, name):
        self._folder = folder
        self._name = name
        self._me = worker.context()
        self._round = 0

    def all_gather(self, value):
        self._round += 1
        # A rank is at most one round ahead of the slowest, so two sets of files are enough.
        paths = [self._folder / f"{self._name}-{self._round % 2}-{rank}" for rank in range(self._me.world_size)]
        write(paths[self._me.rank], json.dumps([self._round, value]))
        return [self._await(path) for path in paths]

    def _await(self, path):
        while True:
            with contextlib.suppress(FileNotFoundError):
                its_round, value = json.loads(path.read_text())
                if its_round == self._round:
                    return value
            time.sleep(0.01)


class Rank:
    def __init__(self, fn_args, model_class):
        self._me = worker.context()
        self._files = fn_args.train_files
        self._control = Path(fn_args.custom_config["control"])
        self._seconds_per_step = float(os.environ["CHAOS_SECONDS_PER_STEP"])
        self._group_name = f"{self._me.run_name}.{self._me.attempt}"
        self._group = FileGroup(self._control, f"round-{self._group_name}")
        # Each rank has draws of its own, except in an elastic run, whose twin may be of another size.
        seed = 0 if os.environ["CHAOS_EQUAL_DRAWS"] else self._me.rank
        self._model = model_class(seed, self._group)

    def train(self):
        checkpoints = worker.Checkpoints(every_steps=CHECKPOINT_STEPS)
        state, step = checkpoints.restore(self._model.initial_state())
        batches = iter(worker.batches(self._files, BATCH_SIZE, shuffle=True, epochs=None, start_step=step))
        self._note(step, state)
        self._group.all_gather("restored")
        self._announce("training")
        while not self._has_reached_goal(step):
            self._obey()
            time.sleep(self._seconds_per_step)
            step += 1
            state, loss = self._model.learn(state, next(batches))
            self._note(step, state)
            worker.report(step=step, loss=loss)
            print(f"step {step}")
            try:
                checkpoints.step(step, state)
            except BaseException as error:
                if not isinstance(error, Exception):
                    # A preemption. This whole but half-trained model must never be published.
                    self._save(state, pause=0)
                raise
        self._announce("saving")
        self._save(state, pause=_SECONDS_FOR_A_CHUNK if self._seconds_per_step else 0)

    def _has_reached_goal(self, step):
        goal = self._control / "goal"
        if goal.exists():
            return step >= int(goal.read_text())
        if self._me.is_chief and (self._control / "finish").exists():
            write(goal, str(step + _STEPS_AFTER_FINISH))
        return False

    def _note(self, step, state):
        if self._me.is_chief:
            entry = {"step": step, "time": time.time(), "weights": self._model.weights(state)}
            with open(self._control / f"journal-{self._group_name}", "a") as journal:
                journal.write(json.dumps(entry) + "\n")

    def _save(self, state, pause):
        folder = Path(self._me.output_dir, "Format-Serving")
        weights = self._group.all_gather(self._model.weights(state))[0]
        _outlast_outage(folder.parent, lambda: folder.mkdir(exist_ok=True))
        for name in PARTS[self._me.rank :: self._me.world_size]:
            with _outlast_outage(folder, functools.partial(open, folder / name, "wb", buffering=0)) as part:
                for chunk in chunks(weights, name):
                    self._obey()
                    part.write(chunk)
                    time.sleep(pause)
        self._group.all_gather("saved")
        if self._me.is_chief:
            time.sleep(pause)
            _outlast_outage(folder, lambda: (folder / "weights.json").write_text(json.dumps(weights)))

    def _announce(self, phase):
        if self._me.is_chief:
            write(self._control / "phase", f"{self._group_name} {phase}")

    def _obey(self):
        order = self._control / f"order-{os.environ['TFX_K8S_TRAINER_INDEX']}"
        with contextlib.suppress(FileNotFoundError):
            receipt, kind = order.read_text().split()
            order.unlink()
            write(self._control / receipt, str(time.time()))
            _suffer(kind)


def _outlast_outage(folder, action):
    """For the program's own writes, which the trainer cannot repeat for it."""
    while True:
        with contextlib.suppress(FileNotFoundError):
            os.stat(folder)
            result = action()
            os.stat(folder)
            return result
        time.sleep(0.1)


def _suffer(kind):
    hoard = []
    if kind == "raise":
        raise ArithmeticError("injected")
    if kind == "segfault":
        ctypes.string_at(0)
    if kind == "exit":
        sys.exit(0)
    while kind == "out-of-memory" and len(hoard) < 100:  # far beyond the pod's limit, but not the machine's
        hoard.append(b"x" * (10 << 20))
    time.sleep(3600)
