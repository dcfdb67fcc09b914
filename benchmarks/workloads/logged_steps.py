"""Short data-parallel steps, each of which prints a line and, under the trainer, reports."""

import itertools
import json
import time
from pathlib import Path

import torch
import torch.distributed as dist

import marking

_STEPS_BETWEEN_LOOKS = 200


def run_fn(fn_args):
    folder, reports = Path(fn_args.custom_config["marks"]).parent, fn_args.custom_config["reports"]
    if reports:
        from tfx_k8s_trainer import worker
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo")
    layers = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 1))
    model = torch.nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    features, labels = torch.randn(1024, 256), torch.randn(1024, 1)
    stamps = []
    for step in itertools.count(1):
        if step % _STEPS_BETWEEN_LOOKS == 0:
            (folder / "warm").touch()
            dist.all_reduce(stops := torch.tensor(int((folder / "stop").exists())))
            if stops:
                break
        stamps.append(time.time())
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(features), labels)
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.4f}")
        if reports:
            worker.report(step=step, loss=loss)
            if worker.preempted():
                return
    if dist.get_rank() == 0:
        (folder / "steps.json").write_text(json.dumps(stamps))
    dist.destroy_process_group()
    marking.leave(fn_args)
