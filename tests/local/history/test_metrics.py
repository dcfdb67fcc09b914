"""What ranks report reaches the run record, or the run fails."""

import json
from pathlib import Path

import pytest

import tfx_k8s_trainer
from tfx_k8s_trainer import worker


def test_one_nan_and_one_spike_among_many_steps_are_on_record(tmp_path):
    def train():
        for step in range(1, 20_001):
            worker.report(step=step, loss={1237: float("nan"), 13_331: 1e6}.get(step, 1.0))

    result = tfx_k8s_trainer.run(train, root=str(tmp_path), training_args={"backend": "local"})

    (attempt,) = json.loads(Path(result.run_dir, "run.json").read_text())["attempts"]
    assert [point for point in attempt["curves"]["loss"] if point[1] != 1] == [[1237, "NaN"], [13_331, 1e6]]


def test_too_many_names_over_all_ranks_are_an_error(tmp_path):
    def train():
        worker.report(step=1, **{f"rank_{worker.context().rank}_{index}": 1 for index in range(80)})

    with pytest.raises(tfx_k8s_trainer.TrainingError, match="together report more than 100 metric names"):
        tfx_k8s_trainer.run(train, root=str(tmp_path), training_args={"backend": "local", "num_workers": 2})
