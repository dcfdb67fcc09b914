"""A small training step in PyTorch, which `stepping` runs."""

import torch

import stepping


def run_fn(fn_args):
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 1))
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        optimizer.zero_grad()
        model(torch.ones(8, 64)).square().mean().backward()
        optimizer.step()

    stepping.drive(fn_args, step)
