"""A script that finishes."""

from pathlib import Path

from tfx_k8s_trainer import worker

me = worker.context()
for step in range(1, 6):
    worker.report(step=step, loss=1 / step)
    print(f"rank {me.rank} counted to {step}")
Path(me.output_dir, f"rank-{me.rank}.txt").write_text("5")
