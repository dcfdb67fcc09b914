"""What TensorBoard and the report show of a run while it trains, and after it has failed."""

import math
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import cli
from tests.support.functions import run
from tests.support.waiting import wait_for
from tfx_k8s_trainer import TrainingError, worker
from tfx_k8s_trainer._protocol.group_status import Details
from tfx_k8s_trainer._runtime.coordinator import tensorboard


def scalars(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def test_tensorboard_and_the_report_show_the_running_attempt_and_the_failed_run(tmp_path, caplog):
    go = str(tmp_path / "go")

    def train():
        worker.report(step=1, **{"löss/train": 0.5})
        while not os.path.exists(go):
            time.sleep(0.05)
        worker.report(step=2, **{"löss/train": 0.25})
        raise ValueError("on purpose")

    caplog.set_level("INFO", "tfx_k8s_trainer")
    running = ThreadPoolExecutor().submit(run, tmp_path, train)
    try:
        [events] = wait_for(lambda: list(tmp_path.glob("runs/*/model_run/reported")), "the event files")
        wait_for(lambda: scalars(events) == {"löss/train": [(1, 0.5)]}, "the first point")
        page = cli.invoke("report", events.parents[1].name, "--to=-").stdout
    finally:
        open(go, "w").close()
    assert isinstance(running.exception(), TrainingError)
    assert "löss/train" in page
    assert "<path" in page
    assert f"tensorboard --logdir {events.parent}" in caplog.text
    assert scalars(events) == {"löss/train": [(1, 0.5), (2, 0.25)]}


@pytest.mark.parametrize("scheme", ["", "local://"])
def test_each_point_is_written_once_whatever_its_value(tmp_path, scheme, monkeypatch):
    monkeypatch.setattr(tensorboard, "_URI_FILE_BYTES", 5000)
    files = tensorboard.EventFiles(f"{scheme}{tmp_path}", "coordinator")
    points = [(-1, 1e300), (0, -math.inf), *((step**5, step / 4) for step in range(1, 1000))]
    for count in (1, 500, 500, 1001):
        files.add(1, Details((), (("x" * 200, tuple(points[:count])),)))
    assert scalars(tmp_path) == {"x" * 200: [(-1, math.inf), *points[1:]]}
    assert len(list(tmp_path.iterdir())) == (2 if scheme else 1)
