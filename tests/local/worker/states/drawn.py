"""Draws a training program from a seed, and compares it with its twin that is saved, lost and restored.

A framework's module gives `make(chance)`, which returns a Program. All of this runs in one worker.
"""

import collections
import dataclasses
import random
import tempfile
import types
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tfx_k8s_trainer import worker
from tfx_k8s_trainer.worker import _context

STEPS = 7
Pair = collections.namedtuple("Pair", "other held")


class Program(NamedTuple):
    parts: dict  # what the state holds, before it is nested
    learn: Callable  # takes the parts and the step, and changes the dict
    show: Callable  # takes the parts, and gives what must be equal


def nest(chance):
    """A function that puts a part within up to three containers, and one that finds it there."""

    @dataclasses.dataclass(frozen=True)
    class Local:  # which pickle cannot name
        held: object

    ways = [
        (lambda it: [0, it], lambda outer: outer[1]),
        (lambda it: (it, None), lambda outer: outer[0]),
        (lambda it: {3: it, "3": "text"}, lambda outer: outer[3]),
        (lambda it: collections.OrderedDict({"a.b/c": it}), lambda outer: outer["a.b/c"]),
        (lambda it: Pair([], it), lambda outer: outer.held),
        (lambda it: types.SimpleNamespace(held=it), lambda outer: outer.held),
        (Local, lambda outer: outer.held),
    ]
    chosen = chance.choices(ways, k=chance.randrange(4))

    def wrap(value):
        for put, _ in chosen:
            value = put(value)
        return value

    def unwrap(value):
        for _, get in reversed(chosen):
            value = get(value)
        return value

    return wrap, unwrap


def restart(folder=None):
    """Plays a new attempt: the next Checkpoints may restore, and the generators are elsewhere."""
    me = worker.context()
    _context.amend(attempt=me.attempt + 1, checkpoint_dir=folder or me.checkpoint_dir)
    random.seed()
    np.random.seed()  # noqa: NPY002


def new_folder():
    return tempfile.mkdtemp(dir=worker.context().output_dir)


def start_afresh():
    restart(new_folder())


def attempt(make, seed, last_step, every_steps=None):
    chance = random.Random(seed)
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    program = make(chance)
    parts = {**program.parts, "best": 0, "noise": [], "own": np.random.default_rng(seed)}
    nests = {name: nest(chance) for name in parts}

    def state():
        return {name: nests[name][0](part) for name, part in parts.items()}

    done = 0
    if every_steps:
        checkpoints = worker.Checkpoints(every_steps=every_steps)
        restored, done = checkpoints.restore(state())
        parts = {name: nests[name][1](part) for name, part in restored.items()}
    for step in range(done + 1, last_step + 1):
        program.learn(parts, step)
        parts["noise"] = [*parts["noise"], random.random(), np.random.rand(), parts["own"].random()]  # noqa: NPY002
        if every_steps:
            checkpoints.step(step, state())
    if every_steps:
        checkpoints.wait()
    return done, [program.show(parts), parts["noise"], repr(parts["best"])]


def compare_twins(make, seeds):
    for seed in seeds:
        chance = random.Random(f"faults {seed}")
        every_steps = chance.randint(1, 3)
        crashes = sorted(chance.sample(range(every_steps, STEPS), chance.randint(1, 2)))
        _, undisturbed = attempt(make, seed, STEPS)
        start_afresh()
        saved = 0
        for last_step in (*crashes, STEPS):
            restart()
            done, resumed = attempt(make, seed, last_step, every_steps)
            assert done == saved, f"seed {seed} went on from step {done}, not {saved}"
            saved = last_step - last_step % every_steps
        assert resumed == undisturbed, f"the twins of seed {seed} differ, with crashes after {crashes}"


def round_trip(saved, given):
    """What a new attempt gets for `given`, after a save of `saved`."""
    start_afresh()
    checkpoints = worker.Checkpoints()
    checkpoints.save(1, saved)
    checkpoints.wait()
    restart()
    return worker.Checkpoints().restore(given)[0]


def first_call(state):
    start_afresh()
    checkpoints = worker.Checkpoints()
    checkpoints.restore(state)
    return checkpoints


def error_of(function, *arguments):
    try:
        function(*arguments)
    except (TypeError, ValueError) as error:
        return str(error)
    return "no error"
