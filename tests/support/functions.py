"""Runs a function on the local backend. A nested function travels by value, so its workers import no test."""

import json
from pathlib import Path

import tfx_k8s_trainer


def run(root, function, *config, **args):
    training_args = {"backend": "local", "framework": "pytorch", **args}
    return tfx_k8s_trainer.run(function, *config, root=root, training_args=training_args)


def record(root):
    (path,) = Path(root).glob("runs/*/run.json")
    return json.loads(path.read_text())
