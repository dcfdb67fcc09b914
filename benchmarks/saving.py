"""For how long a save of 100 MB holds training up, against the same library's blocking save."""

import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import tfx_k8s_trainer
from benchmarks.harness.session import Session
from benchmarks.harness.tables import Target, compared, comparison
from benchmarks.recovery import FRAMEWORKS


def measure(session: Session) -> Iterator[str]:
    rows = []
    for framework in FRAMEWORKS:
        with tempfile.TemporaryDirectory() as root:
            args = {"backend": "local", "framework": framework}
            config = {"framework": framework, "rounds": session.rounds(9)}
            ours, plain = tfx_k8s_trainer.run(_task(), config, root=root, training_args=args).value
        rows.append(compared(f"{framework}, ms", ours, plain, Target("at most", 0.25)))
    yield comparison("Blocking save", *rows)


def _task() -> Callable[[dict[str, Any]], Any]:
    """Nested, so that it travels by value."""

    def save_in_turn(config: dict[str, Any]) -> tuple[list[float], list[float]]:
        import time

        import numpy as np

        from tfx_k8s_trainer import worker

        arrays = [np.random.default_rng(seed).random((1000, 1000), np.float32) for seed in range(25)]
        if config["framework"] == "pytorch":
            import torch
            import torch.distributed.checkpoint as dcp

            state = {"model": torch.nn.ParameterList(map(torch.tensor, arrays))}

            def block(path: str) -> None:
                dcp.save(state, checkpoint_id=path)
        elif config["framework"] == "jax":
            import jax
            import orbax.checkpoint as ocp

            state, saver = {"model": list(map(jax.numpy.array, arrays))}, ocp.StandardCheckpointer()

            def block(path: str) -> None:
                saver.save(path, state)
                saver.wait_until_finished()
        else:
            import tensorflow as tf

            state = {f"layer{number}": tf.Variable(array) for number, array in enumerate(arrays)}

            def block(path: str) -> None:
                tf.train.Checkpoint(**state).write(path)

        checkpoints, ours, plain = worker.Checkpoints(every_steps=1), [], []
        for step in range(1, config["rounds"] + 2):
            started = time.perf_counter()
            checkpoints.step(step, state)
            ours.append(1000 * (time.perf_counter() - started))
            checkpoints.wait()
            started = time.perf_counter()
            block(f"{worker.context().checkpoint_dir}/plain-{step}")
            plain.append(1000 * (time.perf_counter() - started))
        return ours[1:], plain[1:]

    return save_in_turn
