"""One all-reduce in PyTorch, for the start-up and local measures."""

import torch
import torch.distributed as dist

import marking


def run_fn(fn_args):
    marking.enter(fn_args)
    owns_group = not dist.is_initialized()  # Ray Train makes it
    if owns_group:
        dist.init_process_group("gloo")
    dist.all_reduce(total := torch.ones(1))
    marking.check_sum(fn_args, total.item())
    marking.mark(fn_args, "first all-reduce")
    if owns_group:
        dist.destroy_process_group()
    marking.leave(fn_args)
