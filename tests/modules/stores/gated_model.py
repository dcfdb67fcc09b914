"""A small training that stops once at a chosen phase, so that a test can break the storage just then.

`gate` is a folder that is not on that storage. The program makes the file `reached` there, and waits for `open`.
"""

import json
import os
import sys
import time
from pathlib import Path

from tfx_k8s_trainer import worker

STEPS = 6
MODEL_FILES = ("first.json", "second.json")
LAST_WORDS = "The model is written."


def wait_at(gate):
    Path(gate, "reached").touch()
    while not Path(gate, "open").exists():
        time.sleep(0.02)


def wait_at_first(gate, is_the_moment):
    """Waits just before the first call that Python audits, and for which `is_the_moment(event, arguments)` holds."""
    is_waiting = False

    def on_audit_event(event, arguments):
        nonlocal is_waiting
        if not is_waiting and is_the_moment(event, arguments):
            is_waiting = True
            wait_at(gate)

    sys.addaudithook(on_audit_event)


def makes_file_in(text):
    def is_the_moment(event, arguments):
        if event == "open":
            return bool(arguments[2] & os.O_CREAT) and text in str(arguments[0])
        return event == "os.link" and text in str(arguments[1])

    return is_the_moment


def learn(weights, step):
    """Depends on every step, and on their order."""
    return (weights + step).sin()


def run_fn(fn_args):
    train(fn_args.custom_config, fn_args.serving_model_dir)


def train(config, folder=None):
    import torch

    phase = config["phase"]
    gate = config["gate"]
    context = worker.context()
    checkpoints = worker.Checkpoints(every_steps=2)
    if phase == "restore" and context.attempt == 2:
        wait_at(gate)
    state, done = checkpoints.restore({"weights": torch.arange(4.0)})
    for step in range(done + 1, STEPS + 1):
        state["weights"] = learn(state["weights"], step)
        worker.report(step=step)
        if step == 3:
            checkpoints.wait()
            if phase == "restore" and context.attempt == 1:
                os._exit(1)
            if phase == "training":
                wait_at(gate)
            if phase == "save":
                wait_at_first(gate, makes_file_in(context.checkpoint_dir))
        checkpoints.step(step, state)
    checkpoints.wait()
    _write(state["weights"].tolist(), Path(folder or context.output_dir), phase, gate)
    print(LAST_WORDS, flush=True)
    if phase == "commit":
        wait_at(gate)


def _write(weights, folder, phase, gate):
    for name in MODEL_FILES:
        if phase == "last write":
            wait_at(Path(gate, name))
        folder.mkdir(parents=True, exist_ok=True)  # as every library's save does
        (folder / name).write_text(json.dumps(weights))
