"""In the first attempt the last rank raises, while the others wait in an all-reduce."""

import time

import torch
import torch.distributed as dist

import marking
from tfx_k8s_trainer import worker


def run_fn(fn_args):
    context = worker.context()
    if context.attempt > 1:
        marking.enter(fn_args)
    dist.init_process_group("gloo")
    dist.all_reduce(total := torch.ones(1))
    marking.check_sum(fn_args, total.item())
    marking.mark(fn_args, "cold start" if context.attempt == 1 else "first all-reduce")
    if context.attempt == 1:
        time.sleep(2)
        if context.rank == context.world_size - 1:
            marking.mark(fn_args, "crash")
            raise RuntimeError("This crash is part of the benchmark.")
        dist.all_reduce(total)
    dist.destroy_process_group()
    marking.leave(fn_args)
