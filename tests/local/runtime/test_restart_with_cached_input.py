import json
import os
from pathlib import Path

import tfx_k8s_trainer
from tests.support import records
from tfx_k8s_trainer import worker


def test_a_variable_set_after_opening_the_data_costs_no_further_attempt(tmp_path):
    """As Lightning sets one. The first attempt builds the cache, and the second only reads it."""
    rows = tmp_path / "rows.gz"
    records.write(rows, [{"x": [1.0, 2.0], "y": [row]} for row in range(100)], "gzip")

    def train(config):
        batches = worker.batches(config["rows"], 10, cache=True)
        os.environ["SET_LATE"] = "1"
        total = sum(int(batch["y"].sum()) for batch in batches)
        if worker.context().attempt == 1:
            raise RuntimeError("on purpose")
        return total

    arguments = {"backend": "local", "max_restarts": 1}
    result = tfx_k8s_trainer.run(train, {"rows": str(rows)}, root=str(tmp_path / "runs"), training_args=arguments)

    attempts = json.loads(Path(result.run_dir, "run.json").read_text())["attempts"]
    assert [attempt["reason"] for attempt in attempts] == ["exception", ""]
    assert result.value == sum(range(100))
