"""A save that only the chief makes, while its peer waits in a collective."""

import time

import pytest

from tests.support.functions import record, run
from tfx_k8s_trainer import TrainingError, worker


def test_it_is_an_error_soon_and_a_peer_that_is_only_late_is_waited_for(tmp_path):
    def train():
        import torch

        torch.distributed.init_process_group("gloo")
        me = worker.context()
        checkpoints = worker.Checkpoints()
        if not me.is_chief:
            early = torch.distributed.all_reduce(torch.ones(1), async_op=True)
            time.sleep(7)
        checkpoints.restore({})
        if me.is_chief:
            torch.distributed.all_reduce(torch.ones(1))
            (tmp_path / "restored").touch()
            checkpoints.save(1, {})
        else:
            early.wait()
        torch.distributed.barrier()

    with pytest.raises(TrainingError, match="waits for rank 0 in a collective operation, and rank 0 waits for it"):
        run(tmp_path, train, num_workers=2, timeout=120)
    assert (tmp_path / "restored").exists()
    assert len(record(tmp_path)["attempts"]) == 1
