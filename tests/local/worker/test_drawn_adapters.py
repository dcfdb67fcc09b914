"""Drawn files of every type through each framework's adapter: every value is the stored one, or is refused by name.

As a script it takes a framework and a range of seeds.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tests.support import drawn_data
from tfx_k8s_trainer import worker
from tfx_k8s_trainer.worker._data.options import CACHE_VARIABLE

BATCH_SIZE = 6


def joined(batches):
    return {key: np.concatenate([batch[key][batch["_mask"]] for batch in batches]) for key in batches[0]}


def through_pytorch(folder, **options):
    from torch.utils.data import DataLoader

    dataset = worker.torch_dataset(folder, BATCH_SIZE, drop_remainder=False, **options)
    loader = DataLoader(dataset, batch_size=None)
    return joined([{key: np.asarray(tensor) for key, tensor in batch.items()} for batch in loader])


def through_tensorflow(folder, **options):
    import tensorflow as tf

    dataset = worker.tf_dataset(tf.distribute.get_strategy(), folder, BATCH_SIZE, drop_remainder=False, **options)
    try:
        return joined([{key: tensor.numpy() for key, tensor in batch.items()} for batch in dataset])
    except tf.errors.InvalidArgumentError as error:  # how tf.data passes on a ValueError
        raise ValueError(error.message) from None


def through_jax(folder, **options):
    import jax

    batches = list(worker.batches(folder, BATCH_SIZE, drop_remainder=False, **options))
    try:
        return joined([jax.device_get(worker.jax_arrays(batch)) for batch in batches])
    except (TypeError, ValueError) as error:
        refusal = str(error)
    *_, name = options["features"]
    kind = batches[0][name].dtype
    assert repr(name) in refusal
    assert kind.kind == "O" or (kind.itemsize == 8 and not jax.config.jax_enable_x64), refusal
    return joined(batches)  # it was refused with reason, so there is nothing of JAX's to compare


def main(framework, first, stop):
    read = {"pytorch": through_pytorch, "tensorflow": through_tensorflow, "jax": through_jax}[framework]
    compared = 0
    with tempfile.TemporaryDirectory() as folder:
        os.environ[CACHE_VARIABLE] = f"{folder}/cache"
        for seed in range(int(first), int(stop)):
            drawn = drawn_data.draw(seed, Path(folder, str(seed)))
            options = [{}, {"fill": 1}, {"lengths": True}][seed // 3 % 3]
            compared += len(drawn.stored) - len(drawn_data.compare(drawn, read, prefetch=False, **options))
    print(compared)


@pytest.mark.parametrize(("framework", "x64"), [("pytorch", "0"), ("tensorflow", "0"), ("jax", "0"), ("jax", "1")])
def test_every_value_is_the_stored_one_or_is_refused_by_name(framework, x64):
    command = [sys.executable, "-m", __name__, framework, "100", "118"]
    variables = {**os.environ, "JAX_ENABLE_X64": x64}
    done = subprocess.run(command, env=variables, cwd=Path(__file__).parents[3], capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()
    assert int(done.stdout.split()[-1]) > 18 * drawn_data.COLUMNS / 2


if __name__ == "__main__":
    main(*sys.argv[1:])
