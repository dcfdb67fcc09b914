"""A JAX function and a PyTorch script, started by a process that can import neither TFX nor TensorFlow."""

import json
import os
import subprocess
import sys

from tests.support import cli

FUNCTION = """
import json, sys
import tfx_k8s_trainer
from tfx_k8s_trainer import worker
from model import slope

def train(config):
    import fsspec, jax, numpy as np
    from jax.experimental import multihost_utils

    weight, target = 0.0, jax.process_index() + 1.0
    for step in range(1, 31):
        gradient = jax.grad(slope)(weight, target)
        weight -= config["rate"] * float(np.mean(multihost_utils.process_allgather(gradient)))
        worker.report(step=step, weight=weight)
    with fsspec.open(f"{worker.context().output_dir}/rank-{jax.process_index()}", "w") as file:
        file.write(str(weight))
    return {"weight": round(weight, 3)}

result = tfx_k8s_trainer.run(train, {"rate": 0.25}, root=sys.argv[1], training_args=json.loads(sys.argv[2]))
import fsspec
store, folder = fsspec.url_to_fs(result.run_dir)
print(json.dumps({**vars(result), "files": [name.rpartition("/")[2] for name in store.find(folder)]}))
"""

SCRIPT = """
import argparse, torch
from model import slope
from tfx_k8s_trainer import worker

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--set", type=float)
    torch.distributed.init_process_group("gloo")
    net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    optimizer = torch.optim.SGD(net.parameters(), parser.parse_args().set)
    for step in range(1, 31):
        optimizer.zero_grad()
        slope(net(torch.ones(1)), torch.distributed.get_rank() + 1.0).sum().backward()
        optimizer.step()
        worker.report(step=step, weight=net.module.weight)
    raise SystemExit(0)
"""


def _call(folder, popen, *words):
    for name, text in {"function": FUNCTION, "script": SCRIPT, "model": "slope = lambda x, y: (x - y) ** 2"}.items():
        (folder / f"{name}.py").write_text(text)
    (folder / "blocked").mkdir(exist_ok=True)
    for name in ("tfx", "tensorflow"):
        (folder / "blocked" / f"{name}.py").write_text("raise SystemExit('it is not to be imported')")
    command = ["env", f"PYTHONPATH={folder / 'blocked'}{os.pathsep}{os.getcwd()}", sys.executable, *map(str, words)]
    process = popen(command, stdout=subprocess.PIPE)
    printed = process.communicate()[0]
    assert process.returncode == 0
    return json.loads(printed)


def check_jax_function(folder, root, args, popen=subprocess.Popen):
    result = _call(
        folder, popen, folder / "function.py", root, json.dumps({**args, "framework": "jax", "num_workers": 2})
    )
    assert (result["value"], round(result["metrics"]["weight"], 3)) == ({"weight": 1.5}, 1.5)
    assert {"rank-0", "rank-1", "report.html", "run.json", "rank-1.log"} <= set(result["files"])
    assert result["output_dir"].startswith(f"{root}/runs/train-")


def check_pytorch_script(folder, root, args):
    settings = cli.settings({**args, "framework": "pytorch", "num_workers": 2})
    words = [
        "-m",
        "tfx_k8s_trainer",
        "run",
        "--root",
        root,
        *settings,
        "-o",
        "json",
        folder / "script.py",
        "--set",
        0.25,
    ]
    assert round(_call(folder, subprocess.Popen, *words)["metrics"]["weight"], 3) == 1.5
