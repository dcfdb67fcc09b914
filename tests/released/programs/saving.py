"""A module for the Trainer and the Tuner, whose model says which attempt made it."""

from pathlib import Path

from tfx_k8s_trainer import worker


def run_fn(fn_args):
    me = worker.context()
    rate = fn_args.hyperparameters["values"]["rate"] if fn_args.hyperparameters else 0.5
    if rate > 1:
        raise ValueError("the rate is too high")
    for step in range(1, 4):
        worker.report(step=step, loss=rate / step)
    folder = Path(fn_args.serving_model_dir)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"rank-{me.rank}.txt").write_text(f"made in attempt {me.attempt}")
