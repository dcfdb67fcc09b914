"""The supervisor's decisions, over arbitrary orders of events."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import plans
from tfx_k8s_trainer._events import Queued, Refused, Withdrawn, WorkerStatus
from tfx_k8s_trainer._pod.failure import Failure
from tfx_k8s_trainer._pod.snapshot import Snapshot
from tfx_k8s_trainer._supervisor import diagnosis, restarts
from tfx_k8s_trainer._supervisor.state import Attempt, observe
from tfx_k8s_trainer._supervisor.verdict import Allowance, judge

SIZE = 3
ALLOWANCE = Allowance(startup=1800)
RAISED = Failure("exception", 2, 2, "raised KeyError")
PEER_ERROR = Failure("exception", 0, 0, "raised Connection reset by peer", consequence=True)
SILENT = Failure("lost", 1, None, "closed its connection")
MEMORY = Failure("memory", 1, None, "ran out of memory")
RUNNING = [WorkerStatus(index, "running") for index in range(SIZE)]


def snapshot(sequence=1, phase="training", **fields):
    return Snapshot(**{"launch": "ab12", "attempt": 1, "trained": True, **fields}, sequence=sequence, phase=phase)


def ended(outcome, *failures):
    return snapshot(99, "ended", outcome=outcome, failures=failures)


def play(events, gap=0.01, then_wait=0, allowance=ALLOWANCE):
    """Judges after each event, as the supervisor does, and returns the first verdict."""
    attempt, now = Attempt("ab12", 1, SIZE, started=0.0), 0.0
    for event in events:
        now += gap
        attempt = observe(attempt, event, now)
        if verdict := judge(attempt, allowance, now):
            return verdict
    return judge(attempt, allowance, now + then_wait)


indices = st.integers(0, SIZE - 1)
failures = st.sampled_from([RAISED, PEER_ERROR, SILENT, MEMORY, Failure("setup", 0, None, "cannot see")])
statuses = st.one_of(
    st.builds(WorkerStatus, indices, st.just("pending"), trouble=st.sampled_from([None, "doubtful", "hopeless"])),
    st.builds(WorkerStatus, indices, st.sampled_from(["running", "lost"]), unreachable=st.booleans()),
    st.builds(WorkerStatus, indices, st.just("exited"), failure=st.none() | failures),
)
foreign = st.sampled_from([ended("succeeded")._replace(launch="old0"), ended("succeeded")._replace(attempt=7)])
anything_but_success = st.one_of(
    statuses,
    foreign,
    st.builds(snapshot, st.integers(1, 9)),
    st.builds(ended, st.sampled_from(["failed", "preempted", "fenced"]), failures),
    st.builds(Queued, st.booleans()),
    st.builds(Refused, st.just("no"), st.booleans()),
    st.just(Withdrawn()),
)
histories = st.lists(anything_but_success, max_size=12)


@given(histories, st.floats(0, 100), st.floats(0, 10**4))
def test_nothing_but_the_groups_own_word_is_success(events, gap, wait):
    verdict = play(events, gap, wait)
    assert verdict is None or verdict.kind != "succeeded"


@given(histories)
def test_a_repeated_event_changes_nothing(events):
    once = twice = Attempt("ab12", 1, SIZE, started=0.0)
    for now, event in enumerate(events):
        once, twice = observe(once, event, now), observe(observe(twice, event, now), event, now)
        assert once == twice


@given(histories, st.floats(0, 100))
def test_every_run_outside_the_queue_ends_and_can_be_explained(events, gap):
    verdict = play([*events, Queued(False)], gap, then_wait=4000, allowance=Allowance(startup=1800, total=3600))
    text = diagnosis.explain(verdict, Attempt("ab12", 1, SIZE, 0.0), plans.plan(num_workers=SIZE), 1)
    assert text.splitlines()[0].strip()
    assert text.endswith("/data/Trainer/runs/taxi-1234abcd/")


@given(histories, indices, st.sampled_from([MEMORY, SILENT]))
def test_a_dead_worker_never_leaves_a_run_hanging_even_with_no_timeout(events, index, failure):
    assert play([*events, WorkerStatus(index, "exited", failure=failure)], then_wait=40) is not None


def exits(*workers):
    return [WorkerStatus(index, "exited") for index in workers]


@given(st.permutations([*exits(0, 1, 2), snapshot(2), snapshot(3, "closing", outcome="succeeded"), ended("succeeded")]))
def test_success_is_found_in_any_order(events):
    assert play([*RUNNING, snapshot(), *events]).kind == "succeeded"


@given(st.permutations([*exits(0, 1, 2), snapshot(2), ended("failed", RAISED, PEER_ERROR)]))
def test_the_rank_that_raised_is_blamed_in_any_order(events):
    verdict = play([*RUNNING, snapshot(), *events])
    assert (verdict.kind, verdict.failure) == ("crashed", RAISED)


@given(st.permutations([*exits(0, 2), WorkerStatus(1, "exited", failure=MEMORY), ended("failed", SILENT, PEER_ERROR)]))
def test_a_container_killed_for_memory_is_a_crash_in_any_order(events):
    verdict = play([*RUNNING, snapshot(), *events])
    assert (verdict.kind, verdict.failure) == ("crashed", MEMORY)


@given(
    st.sampled_from([ended("preempted"), ended("failed", SILENT), ended("failed", PEER_ERROR)]).flatmap(
        lambda last: st.permutations([*exits(0, 2), WorkerStatus(1, "lost", reason="was evicted"), last])
    )
)
def test_an_eviction_is_a_preemption_in_any_order(events):
    assert play([*RUNNING, snapshot(), *events]).kind == "preempted"


def test_an_evicted_group_gets_its_grace_period_to_checkpoint():
    events = [*RUNNING, snapshot(), WorkerStatus(0, "lost", reason="was evicted")]
    assert play(events, then_wait=15) is None
    assert play(events, then_wait=34).kind == "preempted"


def test_a_node_marked_unreachable_is_believed_only_when_the_hub_is_silent_too():
    events = [*RUNNING, snapshot(), WorkerStatus(0, "running", unreachable=True)]
    assert play(events, then_wait=10) is None
    assert play(events, then_wait=21).kind == "preempted"


@pytest.mark.parametrize(("wait", "kind"), [(59, None), (61, "hopeless")])
def test_a_pull_error_gets_sixty_seconds(wait, kind):
    verdict = play([WorkerStatus(0, "pending", reason="ErrImagePull", trouble="doubtful")], then_wait=wait)
    assert (verdict and verdict.kind) == kind


def test_time_in_the_queue_is_not_counted():
    allowance = Allowance(startup=10, total=10)
    attempt = observe(observe(Attempt("ab12", 1, SIZE, 0.0), Queued(True), 1), Queued(False), 5000)
    assert judge(attempt, allowance, 5008) is None
    assert "startup_timeout" in judge(attempt, allowance, 5009).reason


@given(st.lists(st.sampled_from(["crashed", "preempted", "crowded"]), min_size=1), st.integers(0, 5), st.floats(0, 1))
def test_each_budget_counts_only_its_own_kind(history, budget, jitter):
    args = plans.plan(max_restarts=budget, max_preemptions=budget + 2).args
    allowed = {"crashed": budget, "preempted": budget + 2, "crowded": len(history)}[history[-1]]
    pause = restarts.pause_before_retry(history, args, jitter)
    assert (pause is not None) == (history.count(history[-1]) <= allowed)
    assert pause is None or 0 <= pause <= 60


def test_a_worker_that_cannot_start_is_hopeless_only_until_the_set_up_is_proven():
    verdict = play([WorkerStatus(0, "exited", failure=Failure("setup", 0, None, "sees no GPU"))])
    assert [restarts.reconsider(verdict, proven).kind for proven in (False, True)] == ["hopeless", "preempted"]


def test_a_new_kind_of_trouble_gets_its_own_grace():
    troubles = [WorkerStatus(0, "pending", trouble="doubtful", cure=cure) for cure in ("Create it.", "Check image.")]
    assert play(troubles, gap=100, then_wait=59) is None


def test_the_first_restart_is_at_once_and_later_ones_back_off():
    args = plans.plan(max_restarts=99).args
    assert [restarts.pause_before_retry(["crashed"] * n, args, 1) for n in (1, 2, 3, 4, 50)] == [0, 1, 3, 7, 60]
