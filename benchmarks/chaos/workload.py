"""The module file of a chaos run. Its ranks keep in step through files or a real all-reduce, and hang when one dies.

Its state is a hash chained through every step. It trains until the file `finish` exists, then saves slowly.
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

PARTS, CHUNKS_A_PART = [f"part-{index}" for index in range(6)], 10


def advance(state, step):
    return hashlib.sha256(f"{state} {step}".encode()).hexdigest()


def chunks(state, name):
    return [hashlib.shake_128(f"{state} {name} {index}".encode()).digest(4096) for index in range(CHUNKS_A_PART)]


def retry(folder, action):
    """Storage may be away."""
    while True:
        with contextlib.suppress(FileNotFoundError):
            os.stat(folder)
            result = action()
            os.stat(folder)
            return result
        time.sleep(0.1)


def join(framework):
    """Returns a function that sums a one from each rank."""
    library = sys.modules.get({"pytorch": "torch"}.get(framework, framework))
    if framework == "pytorch":
        library.distributed.init_process_group("gloo")
        return lambda: (library.distributed.all_reduce(total := library.ones(1)), total.item())[1]
    if framework == "jax":
        add = library.pmap(lambda one: library.lax.psum(one, "ranks"), axis_name="ranks")
        return lambda: add(library.numpy.ones(1)).addressable_data(0).item()
    if framework == "tensorflow":
        strategy = library.distribute.MultiWorkerMirroredStrategy()
        return lambda: int(strategy.reduce("SUM", strategy.run(lambda: library.constant(1)), axis=None))
    return None


def write(path, text):
    draft = path.with_name(f".{os.urandom(6).hex()}")
    draft.write_text(text)
    draft.rename(path)


def run_fn(fn_args):
    _Rank(fn_args).train()


class _Rank:
    def __init__(self, fn_args):
        self._context = worker.context()
        self._model = Path(self._context.output_dir, "Format-Serving")
        self._all_reduce = join(os.environ["CHAOS_FRAMEWORK"])
        self._control = Path(fn_args.custom_config["control"])
        self._group = f"{self._model.parent.name}-{self._context.attempt}"

    def train(self):
        checkpoint, goal = Path(self._context.checkpoint_dir, "latest"), self._control / "goal"
        step, state = retry(
            checkpoint.parent, lambda: json.loads(checkpoint.read_text()) if checkpoint.exists() else (0, "")
        )
        self._meet("loaded", 0)
        self._announce("training")
        preempted = False
        while not preempted and not (goal.exists() and step >= int(goal.read_text())):
            self._obey()
            time.sleep(0.1)
            step += 1
            state = advance(state, step)
            worker.report(step=step, loss=1 / step)
            print(f"step {step}")
            if self._context.is_chief and (self._control / "finish").exists() and not goal.exists():
                write(goal, str(step + 10))
            if self._all_reduce:
                assert self._all_reduce() == self._context.world_size
            else:
                self._meet("step", step)
            preempted = worker.preempted()
            if self._context.is_chief and (preempted or step % 7 == 0):
                retry(checkpoint.parent, functools.partial(write, checkpoint, json.dumps([step, state])))
        if not preempted:
            self._announce("saving")
        # After a preemption too: a whole but half-trained model, which must never be published.
        self._save(state, pause=0 if preempted else 0.12)

    def _save(self, state, pause):
        retry(self._model.parent, lambda: self._model.mkdir(exist_ok=True))
        for name in PARTS[self._context.rank :: self._context.world_size]:
            with retry(self._model, functools.partial(open, self._model / name, "wb", buffering=0)) as part:
                for chunk in chunks(state, name):
                    self._obey()
                    part.write(chunk)
                    time.sleep(pause)
        self._meet("saved", 0)
        if self._context.is_chief:
            time.sleep(pause)
            retry(self._model, self._write_checksums)

    def _write_checksums(self):
        sums = {name: hashlib.sha256((self._model / name).read_bytes()).hexdigest() for name in PARTS}
        (self._model / "checksums.json").write_text(json.dumps(sums))

    def _meet(self, what, count):
        places = [self._control / f"{what}-{self._group}-{rank}" for rank in range(self._context.world_size)]
        write(places[self._context.rank], str(count))
        while not all(place.exists() and int(place.read_text()) >= count for place in places):
            time.sleep(0.03)

    def _announce(self, phase):
        if self._context.is_chief:
            write(self._control / "phase", f"{self._group} {phase}")

    def _obey(self):
        order = self._control / f"order-{os.environ['TFX_K8S_TRAINER_INDEX']}"
        with contextlib.suppress(FileNotFoundError):
            receipt, kind = order.read_text().split()
            order.unlink()
            write(self._control / receipt, str(time.time()))
            _suffer(kind)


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
