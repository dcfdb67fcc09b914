"""A PyTorch model that reads its data, saves its checkpoints and writes its weights wherever the run's root is."""

import itertools
import os

import fsspec
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import DataLoader

from tfx_k8s_trainer import worker

STEPS = 12


def run_fn(fn_args):
    train(fn_args.train_files, fn_args.serving_model_dir, fn_args.custom_config["crash_at"])


def train(files, folder, crash_at):
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    assert fsspec.open_files(files), "The program's own client of the store is alive when the loader forks."
    model = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    checkpoints = worker.Checkpoints(every_steps=2)
    state, done = checkpoints.restore({"model": model, "optimizer": optimizer})
    parallel = nn.parallel.DistributedDataParallel(model)
    rows = worker.torch_dataset(files, 8, shuffle=True, start_step=done)
    loader = DataLoader(rows, batch_size=None, num_workers=2)  # forks, after this process has used the store
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    context = worker.context()
    for step, batch in zip(range(done + 1, STEPS + 1), batches, strict=False):
        loss = nn.functional.mse_loss(parallel(batch["x"].float()).ravel(), batch["y"].float().ravel())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        worker.report(step=step, loss=loss, resumed_at=done)
        if step == crash_at and context.attempt == 1:
            checkpoints.wait()
            os._exit(1)
        checkpoints.step(step, state)
    checkpoints.wait()
    if context.is_chief:
        save(model.state_dict(), folder)


def save(weights, folder):
    if "://" in folder:
        with fsspec.open(f"{folder}/model.safetensors", "wb") as file:
            file.write(safetensors.torch.save(weights))
    else:
        os.makedirs(folder, exist_ok=True)
        safetensors.torch.save_file(weights, f"{folder}/model.safetensors")  # with mode 0600
