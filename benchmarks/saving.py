"""For how long a save holds training up, against the same library's blocking save, and how a restore grows."""

import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import tfx_k8s_trainer
from benchmarks.harness.session import Session
from benchmarks.harness.tables import Target, compared, comparison
from benchmarks.recovery import FRAMEWORKS


def measure(session: Session) -> Iterator[str]:
    rows = []
    for megabytes, rounds in [(100, 9)] if session.smoke else [(100, 9), (1000, 3)]:
        for framework in FRAMEWORKS:
            config = {"framework": framework, "megabytes": megabytes, "rounds": session.rounds(rounds)}
            ours, plain = _run(_saving_task(), config, framework)
            rows.append(compared(f"{framework}, {megabytes:,} MB, ms", ours, plain, Target("at most", 0.3)))
    yield comparison("Blocking save", *rows)

    few = 100 if session.smoke else 1000
    small, large = _run(_restoring_task(), {"counts": [few, 10 * few]}, "pytorch")
    row = compared("PyTorch's restore with Adam, s", [large], [small], Target("at most", 15))
    yield comparison(f"{few:,} tensors", row, ours=f"{10 * few:,} tensors")


def _run(task: Callable[[dict[str, Any]], Any], config: dict[str, Any], framework: str) -> Any:
    with tempfile.TemporaryDirectory() as root:
        args = {"backend": "local", "framework": framework}
        return tfx_k8s_trainer.run(task, config, root=root, training_args=args).value


def _restoring_task() -> Callable[[dict[str, Any]], Any]:
    def restore_each(config: dict[str, Any]) -> list[float]:
        import time

        import torch

        from tfx_k8s_trainer import worker

        seconds = []
        for count in config["counts"]:
            model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(count // 2)))
            optimizer = torch.optim.Adam(model.parameters())
            for parameter in model.parameters():
                parameter.grad = torch.ones_like(parameter)
            optimizer.step()
            state = {"model": model, "optimizer": optimizer}
            checkpoints = worker.Checkpoints(name=str(count))
            checkpoints.save(1, state)
            checkpoints.wait()
            started = time.perf_counter()
            checkpoints.restore(state)
            seconds.append(time.perf_counter() - started)
        return seconds

    return restore_each


def _saving_task() -> Callable[[dict[str, Any]], Any]:
    """Nested, so that it travels by value."""

    def save_in_turn(config: dict[str, Any]) -> tuple[list[float], list[float]]:
        import shutil
        import time

        import numpy as np

        from tfx_k8s_trainer import worker

        def milliseconds(action: Callable[..., object], *arguments: Any) -> float:
            started = time.perf_counter()
            action(*arguments)
            return 1000 * (time.perf_counter() - started)

        def update() -> None:
            """TensorFlow copies a saved variable only at its next update, so that counts as a part of the save."""
            if config["framework"] == "tensorflow":
                for variable in state.values():
                    variable.assign_add(ones)

        seeds = range(config["megabytes"] // 4)
        arrays = (np.random.default_rng(seed).random((1000, 1000), np.float32) for seed in seeds)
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
            ones = tf.ones([1000, 1000])

            def block(path: str) -> None:
                tf.train.Checkpoint(**state).write(path)

        checkpoints, ours, plain = worker.Checkpoints(every_steps=1), [], []
        for step in range(1, config["rounds"] + 2):
            usual_update = milliseconds(update)
            ours.append(milliseconds(checkpoints.step, step, state) + milliseconds(update) - usual_update)
            checkpoints.wait()
            folder = f"{worker.context().checkpoint_dir}/plain-{step}"
            plain.append(milliseconds(block, f"{folder}/state"))
            shutil.rmtree(folder)
        return ours[1:], plain[1:]

    return save_in_turn
