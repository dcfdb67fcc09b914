"""A rank dies or stalls, or leaves bad output."""

import json
import os
from pathlib import Path

import pytest

from tests.support import pods
from tests.support.training import Training
from tests.support.waiting import wait_for


def start(namespace, source=None, **args):
    return Training.on(namespace, source, **args).start()


def test_the_rank_that_raised_is_named_and_not_its_peers_in_the_collective(namespace):
    source = """
        import torch
        import torch.distributed as dist

        def run_fn(fn_args):
            dist.init_process_group()
            try:
                dist.barrier()
                if dist.get_rank() == 2:
                    raise KeyError("no such feature")
                dist.all_reduce(torch.ones(1))
            finally:
                dist.destroy_process_group()  # so the peers fail too, and at the same moment
    """
    training = start(namespace, source, num_workers=3, framework="pytorch")
    headline, _, rest = training.error().partition("\n")
    assert headline.startswith("rank 2 (pod test-trainer-")
    assert headline.endswith("raised KeyError: 'no such feature'")
    assert 'raise KeyError("no such feature")' in rest
    assert "Connection" not in rest
    assert f"Logs and report: {training.run_dir}/" in rest
    assert "KeyError" in training.log(2)
    record = training.record()
    assert (record["version"], record["status"], record["attempts"][0]["failed_rank"]) == (1, "failed", 2)
    assert "Scheduled" in {event["reason"] for event in record["attempts"][0]["events"]}
    namespace.assert_empty()


@pytest.mark.parametrize(
    ("rank", "fault", "expected"),
    [
        (1, "hoard = [b'x' * 10**7 for _ in range(200)]", ["out of memory at its 200Mi limit", "memory_per_worker"]),
        (0, "import ctypes; ctypes.string_at(0)", ["killed by SIGSEGV", "order.py"]),
        (1, "import sys; sys.exit(0)", ["called sys.exit(0) before it returned"]),
        (1, "os.kill(os.getpid(), 9)", ["was killed by SIGKILL"]),
    ],
    ids=["memory", "segfault", "exit", "killed"],
)
def test_a_death_is_named_by_its_true_cause(namespace, rank, fault, expected):
    training = start(namespace, memory_per_worker="200Mi")
    training.started(0), training.started(1)
    error = training.order(rank, fault).error()
    assert error.startswith(f"rank {rank} (pod ")
    assert [text for text in expected if text not in error] == []
    assert all(f"rank {each} starts" in training.log(each) for each in (0, 1))
    namespace.assert_empty()


def test_crashes_and_preemptions_have_separate_budgets(namespace):
    training = start(namespace, max_restarts=1, max_preemptions=1)
    training.started(1)
    training.order(1, "raise ValueError('once')").started(1, attempt=2)
    namespace.kubectl("delete", "pod", pods.name_of(pods.worker_pod(namespace, 1)), "--wait=false")
    training.started(1, attempt=3)
    pods.evict(namespace, pods.worker_pod(namespace, 1))
    error = training.error()
    assert "was evicted (EvictionByEvictionAPI" in error
    assert "max_preemptions (1) is used up" in error
    assert training.outcomes() == ["crashed", "preempted", "preempted"]
    namespace.assert_empty()


def test_an_evicted_group_checkpoints_at_one_step_and_publishes_only_the_finished_model(namespace):
    training = start(namespace, processes_per_worker=2)
    for rank in range(4):
        training.started(rank)
    training.order(3, "time.sleep(1)")  # the ranks are at different steps when the notice comes
    pods.evict(namespace, pods.worker_pod(namespace, 0))
    resumed_at = {training.started(rank, attempt=2)["first_step"] for rank in range(4)}
    assert len(resumed_at) == 1
    assert resumed_at.pop() > 0
    assert list(training.run_dir.glob("attempt-1/output-*/Format-Serving/model.json")), "it saved, then returned"
    training.finish().result()
    assert (training.saved()["attempt"], training.saved()["rank"]) == (2, 0)
    assert training.properties()["attempts"] == 2
    assert training.outcomes() == ["preempted", "succeeded"]
    namespace.assert_empty()


def test_a_pod_that_is_deleted_with_no_grace_is_a_preemption(namespace):
    training = start(namespace)
    training.started(0), training.started(1)
    training.order(0, "time.sleep(600)")
    namespace.kubectl("delete", "pod", pods.name_of(pods.worker_pod(namespace, 0)), "--force", "--grace-period=0")
    training.started(1, attempt=2)
    training.finish().result()
    assert training.outcomes() == ["preempted", "succeeded"]
    namespace.assert_empty()


def test_a_stall_records_every_ranks_stack_and_blames_the_one_behind(namespace):
    training = start(namespace, stall_timeout="3s")
    training.started(0), training.started(1)
    training.order(1, "def read_slow_disk(): time.sleep(600)\nread_slow_disk()")
    wait_for(lambda: not (training.control / "order-1").exists(), "rank 1 to block")
    training.order(0, "worker.report(step=10**6)\ndef all_reduce(): time.sleep(600)\nall_reduce()")
    error = training.error()
    assert error.startswith("rank 1 ")
    assert "made no progress for 3 s" in error
    assert "read_slow_disk" in error
    assert "read_slow_disk" in training.log(1)
    assert "all_reduce" in training.log(0)
    namespace.assert_empty()


def test_an_attempt_that_dies_while_saving_leaves_nothing_in_the_model(namespace):
    training = start(namespace, max_restarts=1)
    training.started(0), training.started(1)
    training.order(
        0,
        """
        os.makedirs(fn_args.serving_model_dir)
        open(fn_args.serving_model_dir + "/half.bin", "w").write("half")
        os.abort()
        """,
    )
    training.started(0, attempt=2)
    model = training.finish().result()
    assert os.listdir(Path(model.uri, "Format-Serving")) == ["model.json"]
    namespace.assert_empty()


def test_a_run_fn_that_saves_nothing_publishes_nothing(namespace):
    source = """
        import os

        def run_fn(fn_args):
            os.makedirs(fn_args.serving_model_dir)
    """
    training = start(namespace, source)
    assert "without saving a model" in training.error()
    assert training.record()["status"] == "failed"
    namespace.assert_empty()


def test_a_flood_of_output_is_saved_whole_and_changes_no_verdict(namespace, caplog):
    training = start(namespace)
    training.started(0), training.started(1)
    forged = json.dumps({"launch": "x", "attempt": 1, "sequence": 10**9, "phase": "ended", "outcome": "failed"})
    training.order(
        0,
        f"""
        print("[state] " + {forged!r})
        print("x" * 30_000_000)
        os.write(1, bytes(range(256)) + b"\\n" + b"a short line\\n" * 500_000)
        print("the end")
        """,
    )
    wait_for(lambda: not (training.control / "order-0").exists(), "the flood")
    training.finish().result()
    log = training.log(0)
    assert (log.count("a short line"), "x" * 30_000_000 in log, "the end" in log) == (500_000, True, True)
    assert len(caplog.text) < 5_000_000
    assert "lines are only in this rank's log file" in caplog.text
    namespace.assert_empty()
