"""The hub's decisions, and a rank's side of agreeing when to stop."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import plans
from tfx_k8s_trainer._pod import snapshot
from tfx_k8s_trainer._pod.failure import Failure
from tfx_k8s_trainer._pod.group import Group
from tfx_k8s_trainer._pod.progress import Progress
from tfx_k8s_trainer.worker import _session, report

SIZE = 3


def training_group(**args):
    group = Group(plans.briefing(num_workers=SIZE, **args), attempt=1)
    for worker in range(SIZE):
        assert group.outbox == [], "nobody starts before all are there"
        group.join(worker)
        tell(group, worker, "ready")
    assert group.outbox.pop() == ("go", {})
    return group


def tell(group, rank, kind, now=0, **fields):
    group.receive(rank, {"type": kind, "rank": rank, **fields}, now)
    group.tick(now)


def outcome(group, now=1000):
    group.tick(now)
    state = group.snapshot()
    assert snapshot.decode(state.encode()) == state
    return state.outcome


@given(st.permutations([("returned", 0), ("returned", 1), ("returned", 2), ("sigterm", 1)]))
def test_success_needs_every_rank_to_return_before_any_sigterm(messages):
    group = training_group()
    for kind, rank in messages:
        tell(group, rank, kind)
    assert outcome(group) == ("succeeded" if messages[-1][0] == "sigterm" else "preempted")


def test_no_rank_exits_until_all_have_returned():
    group = training_group()
    tell(group, 0, "returned")
    tell(group, 2, "returned", now=10**6)
    assert group.outbox == []
    tell(group, 1, "returned", now=10**6)
    assert [kind for kind, _ in group.outbox] == ["release"]


@given(st.permutations(range(SIZE)), st.sampled_from(["exception", "signal", "memory", "exit"]))
def test_the_cause_comes_before_its_consequences(order, kind):
    group = training_group()
    for position, rank in enumerate(order):
        failure = Failure(kind if rank == 2 else "exception", rank, rank, "failed", consequence=rank != 2)
        tell(group, rank, "failed", now=position * 0.5, failure=list(failure))
    assert (outcome(group), group.snapshot().failures[0].rank) == ("failed", 2)


@given(st.lists(st.integers(1, 20), min_size=SIZE, max_size=SIZE))
def test_preempted_turns_true_at_the_same_call_on_every_rank(calls_so_far):
    group, sessions = training_group(), [_session.Session() for _ in range(SIZE)]
    tell(group, 1, "sigterm")
    for rank, (session, calls) in enumerate(zip(sessions, calls_so_far, strict=True)):
        assert not any(session.preempted() for _ in range(calls))
        tell(group, rank, "polls", count=session.hold(), listening=True)
    assert [kind for kind, _ in group.outbox] == ["hold", "stop_at"]
    for session in sessions:
        session.stop_at(**group.outbox[-1][1])
        next(filter(None, iter(session.preempted, None)))
    assert {session.polls for session in sessions} == {max(calls_so_far) + 1}


@pytest.mark.parametrize(("listening", "expected"), [(True, None), (False, "preempted")])
def test_a_group_waits_for_a_checkpoint_only_if_some_rank_can_write_one(listening, expected):
    group = training_group()
    tell(group, 0, "sigterm")
    for rank in range(SIZE):
        tell(group, rank, "polls", count=0, listening=listening and rank == 0)
    assert outcome(group, now=20) == expected
    assert outcome(group, now=29) == "preempted"


def test_output_is_progress_only_until_ranks_report():
    group = training_group(stall_timeout=10)
    tell(group, 0, "ping", now=9, printed=True)
    tell(group, 0, "progress", now=18, step=1, seconds_per_step=None, metrics={}, points=[])
    tell(group, 0, "ping", now=27, printed=True)
    assert group.outbox == []
    group.tick(29)
    assert group.outbox == [("dump", {})]
    assert outcome(group) == "failed"
    assert group.snapshot().failures[0].kind == "stall"


def test_a_stall_that_is_a_dead_node_counts_as_a_loss():
    group = training_group(stall_timeout=5)
    group.tick(6)
    for rank in (0, 2):
        tell(group, rank, "stacks", now=6, text="all_reduce")
    assert outcome(group, now=20) is None
    group.lose(1, "has been silent", now=22)
    assert (outcome(group, now=23), group.snapshot().failures[0].kind) == ("failed", "lost")


def test_a_worker_joins_once_and_only_while_the_group_gathers():
    group = Group(plans.briefing(num_workers=2), attempt=1)
    group.join(0)
    assert [group.admits(worker) for worker in (0, 1, 2, "1")] == [False, True, False, False]
    group.fence(now=0)
    assert not group.admits(1)


@given(st.integers(1, 5000))
def test_a_curve_is_bounded_and_keeps_both_ends(count):
    progress = Progress()
    for rank in (1, 0, 2):
        points = [(step, {"loss": rank}) for step in range(count)]
        progress.add(rank, {"step": count, "seconds_per_step": 1, "metrics": {"loss": rank}, "points": points})
    curve = progress.curves()["loss"]
    assert (curve[0], curve[-1], progress.metrics()) == ((0, 0), (count - 1, 0), {"loss": 0})
    assert min(count, 500) <= len(curve) <= 1001


@pytest.mark.parametrize("arguments", [{"loss": [1, 2]}, {"loss": None}, {"step": 1.5}])
def test_report_refuses_what_is_not_a_number_even_in_a_group_of_one(arguments):
    with pytest.raises(TypeError, match=r"worker\.report needs"):
        report(**arguments)
