"""Storage that goes away during a save costs only time, and a state needs no framework."""

import os
import threading
from pathlib import Path

import pytest

from tests.support.functions import record, run
from tfx_k8s_trainer import worker
from tfx_k8s_trainer.worker import _context, _session
from tfx_k8s_trainer.worker._checkpoints import series


def counters():
    def make(framework):
        """A state of four sharded or replicated zeros, a step that adds one in place, and this rank's numbers."""
        if framework == "pytorch":
            import torch
            from torch.distributed import tensor

            torch.distributed.init_process_group("gloo")
            torch.distributed.all_reduce(torch.ones(1))
            zeros = tensor.zeros(4, device_mesh=tensor.init_device_mesh("cpu", (2,)), placements=[tensor.Shard(0)])
            return zeros, lambda it: it.add_(1), lambda it: it.to_local().tolist()
        if framework == "jax":
            import jax
            import numpy as np

            rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("data",)), jax.P("data"))
            zeros = jax.jit(lambda: jax.numpy.zeros(4), out_shardings=rows)()
            return zeros, jax.jit(lambda it: it + 1, donate_argnums=0), lambda it: it.addressable_data(0).tolist()
        import tensorflow as tf

        with tf.distribute.MirroredStrategy().scope():
            variable = tf.Variable([0.0, 0.0])
        return variable, lambda it: (it.assign_add([1.0, 1.0]), it)[1], lambda it: it.numpy().tolist()

    return make


@pytest.mark.parametrize("framework", ["pytorch", "jax", "tensorflow"])
def test_a_save_outlasts_an_outage_with_the_state_of_its_own_step_and_a_lasting_one_is_an_error(tmp_path, framework):
    make = counters()
    link = tmp_path / "mount"
    (tmp_path / "disk").mkdir()
    link.symlink_to("disk")

    def train():
        def point_mount_at(name):
            if worker.context().is_chief:
                os.symlink(name, f"{link}.new")
                os.replace(f"{link}.new", link)

        def save_while_away(step):
            checkpoints.wait()
            _session.all_reduce_min("ready", 0)
            point_mount_at("nowhere")
            _session.all_reduce_min("away", 0)
            checkpoints.step(step, {"counter": counter})

        os.umask(0o027)
        counter, add_one, show = make(framework)
        checkpoints = worker.Checkpoints(every_steps=1)
        checkpoints.restore({"counter": counter})
        checkpoints.step(1, {"counter": (counter := add_one(counter))})
        counter = add_one(counter)
        save_while_away(2)
        counter = add_one(counter)
        threading.Timer(1.5, point_mount_at, ["disk"]).start()
        checkpoints.wait()
        state, step = checkpoints.restore({"counter": counter})
        counter = state["counter"]
        assert (step, show(counter)) == (2, [2, 2])

        series.OUTAGE_SECONDS = 0.3
        save_while_away(3)
        with pytest.raises(OSError, match=r"Cannot save the checkpoint .*step-3-|another rank's part"):
            checkpoints.wait()
        point_mount_at("disk")

    run(tmp_path, train, framework=framework, num_workers=2, checkpoint_dir=str(link / "saved"), timeout=170)
    assert len(record(tmp_path)["attempts"]) == 1
    assert len(list(Path(link, "saved").glob("*.json"))) == 2
    assert [path for path in Path(link, "saved").rglob("*") if path.stat().st_mode & 0o027] == []


def test_a_state_without_a_framework_comes_back_whatever_is_imported_by_then(tmp_path):
    def train():
        import random
        import sys

        import numpy as np

        def make(number):
            return {"weights": np.full(3, number), "own": random.Random(number)}

        checkpoints = worker.Checkpoints()
        saved = make(1.5)
        checkpoints.save(1, saved)
        checkpoints.wait()
        assert not sys.modules.keys() & {"jax", "torch", "tensorflow"}
        expected = saved["own"].random()
        for attempt, library in ((2, "json"), (3, "jax")):
            __import__(library)
            _context.amend(attempt=attempt)
            state, step = worker.Checkpoints().restore(make(0.0))
            assert (step, state["weights"].tolist(), state["own"].random()) == (1, [1.5] * 3, expected)

    run(tmp_path, train)
