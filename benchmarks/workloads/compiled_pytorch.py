"""A training step of a narrow transformer under `torch.compile`. Compiling it takes far longer than running it."""

import torch

import marking
import stepping
from tfx_k8s_trainer import worker

WIDTH = 64
HEADS = 4


class Model(torch.nn.Module):
    """A class of its own, as torch.compile passes over a model that is made of PyTorch's alone."""

    def __init__(self, layers):
        super().__init__()
        self.layers = torch.nn.ModuleList(
            torch.nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, dropout=0, batch_first=True)
            for _ in range(layers)
        )

    def forward(self, tokens):
        for layer in self.layers:
            tokens = layer(tokens)
        return tokens


def run_fn(fn_args):
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.compile(Model(fn_args.custom_config["layers"])))
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        optimizer.zero_grad()
        model(torch.ones(4, 32, WIDTH)).square().mean().backward()
        optimizer.step()
        spent = torch._dynamo.utils.calculate_time_spent()
        name = f"attempt {worker.context().attempt}"
        tracing = spent["entire_frame_compile"] - spent["backend_compile"]
        marking.mark(fn_args, f"{name}: tracing", tracing)
        marking.mark(fn_args, f"{name}: compiling or loading", spent["total_wall_time"] - tracing)

    stepping.drive(fn_args, step)
