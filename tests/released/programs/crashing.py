"""A Trainer's module that crashes after it has saved steps 2, 4 and 6."""

import json
from pathlib import Path

import torch

from tfx_k8s_trainer import worker


def run_fn(fn_args):
    attempt = worker.context().attempt
    torch.distributed.init_process_group("gloo")
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    checkpoints = worker.Checkpoints(every_steps=2)
    state, restored = checkpoints.restore({"model": model})
    for step in range(restored + 1, 11):
        model.weight.data += step
        worker.report(step=step, weight=model.weight.item())
        checkpoints.step(step, state)
        if step == restored + 2 and step <= 6:
            checkpoints.wait()
            raise ValueError(f"attempt {attempt} fails")
    Path(fn_args.serving_model_dir).write_text(json.dumps({"restored": restored, "weight": model.weight.item()}))
