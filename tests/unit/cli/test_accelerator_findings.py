"""How `doctor --accelerators` judges the reports of its ranks."""

import pytest

from tests.support import plans
from tfx_k8s_trainer._cli.accelerator_findings import judge

TIMED = {"seconds": 0.01, "bytes": 10**9, "parts": 4}


def report(worker, *gpus, **changes):
    healthy = {"kind": "gpu", "given": 2, "seen": 2, "cuda": "12.8", "gpus": dict.fromkeys(gpus, "H100"), **TIMED}
    return {name: value for name, value in {"worker": worker, **healthy, **changes}.items() if value is not None}


def findings(*reports, gpus=2):
    args = plans.plan(framework="jax", num_workers=2, num_gpus_per_worker=gpus).args
    return [f"{each.status}: {each.message}" for each in judge(list(reports), args)]


def test_the_slowest_rank_sets_the_bus_bandwidth():
    _, devices, all_reduce = findings(report(0, "a", "b"), report(1, "c", "d", seconds=0.02))
    assert devices == "ok: 2 worker(s) have 4 GPU(s), none of them shared: H100."
    assert all_reduce == "ok: 953 MiB over 4 GPUs in 20.0 ms: a bus bandwidth of 75 GB/s, across 2 workers."


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        (report(1, "b", "c"), "failed: Workers 0 and 1 both have b"),
        (report(1, "c"), "failed: Rank 1 was given 2 GPU(s), and the driver shows 1"),
        (report(1, "c", "d", seen=1), "failed: On rank 1, jax sees 1 of its 2"),
        (report(1, "c", given=1, seen=1), "warning: 2 worker(s) asked for 2 GPU(s) each, and use 3"),
        (report(1, "c", "d", seconds=None), "failed: It did not end in time"),
        (report(1, "c", "d", seconds=None, error="NCCL error."), "failed: It fails on rank 1. NCCL error. Let"),
        (report(0, "a", "b"), "warning: 953 MiB"),
    ],
)
def test_one_rank_spoils_one_check(second, expected):
    (spoilt,) = [text for text in findings(report(0, "a", "b"), second) if not text.startswith("ok")]
    assert spoilt.startswith(expected)


def test_devices_that_only_the_framework_can_try_are_counted_and_not_called_distinct():
    tpus = [{"worker": worker, "kind": "tpu", "given": 0, "seen": 4, **TIMED} for worker in (0, 1)]
    driver, devices, _ = findings(*tpus, gpus=0)
    assert (driver, devices) == (
        "ok: jax starts its TPU runtime.",
        "ok: Each rank sees 4 TPU device(s). They were only counted.",
    )
