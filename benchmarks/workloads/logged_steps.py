"""Short data-parallel steps, each of which prints a line and, under the trainer, reports."""

import time

import torch
import torch.distributed as dist

import marking

_UNTIMED_STEPS = 50


def run_fn(fn_args):
    steps, reports = fn_args.custom_config["steps"], fn_args.custom_config["reports"]
    if reports:
        from tfx_k8s_trainer import worker
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo")
    layers = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 1))
    model = torch.nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    features, labels = torch.randn(1024, 256), torch.randn(1024, 1)
    for step in range(-_UNTIMED_STEPS, steps):
        if step == 0:
            started = time.perf_counter()
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(features), labels)
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.4f}")
        if reports:
            worker.report(step=step + _UNTIMED_STEPS, loss=loss)
            if worker.preempted():
                return
    marking.mark(fn_args, "seconds a step", (time.perf_counter() - started) / steps)
    dist.destroy_process_group()
    marking.leave(fn_args)
