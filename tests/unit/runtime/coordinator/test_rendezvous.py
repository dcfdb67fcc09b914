"""The hub's decisions, and a rank's side of agreeing when to stop."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import plans
from tfx_k8s_trainer._protocol import codec, messages
from tfx_k8s_trainer._protocol.causes import Failure
from tfx_k8s_trainer._protocol.folder import Ticket
from tfx_k8s_trainer._protocol.group_status import Pace
from tfx_k8s_trainer._runtime.coordinator import rendezvous as groups
from tfx_k8s_trainer._runtime.coordinator.progress import Progress
from tfx_k8s_trainer.worker import _session, report

SIZE = 3
SIGTERM = messages.Signalled(leaving=True)


class Group(groups.Group):
    """Has one rank a worker, and ticks after all that it is told."""

    def __init__(self, present=SIZE, **args):
        super().__init__(plans.briefing(**{"num_workers": SIZE, **args}), 1, "pod-0", Ticket("ab12"), None, 0)
        for worker in range(present):
            assert self.started(0) is None or "min_workers" in args, "nobody starts before all are there"
            self.arrive(worker)
        self.first = self.started(0 if present == len(self._briefing.hosts) else 3)

    def arrive(self, worker, now=0):
        self.join(worker, f"pod-{worker}", now)
        self.receive(worker, messages.Warm(), now)

    def started(self, now):
        self.tick(now)
        self.note_stored(self.snapshot(), now)
        starts = [message for message in self.sent() if isinstance(message, messages.Start)]
        return starts[0].membership if starts else None

    def tell(self, worker, *news, now=0):
        for message in news:
            self.receive(worker, message, now)
        self.tick(now)

    def finish(self, *workers, now=0, interrupted=False):
        for worker in workers:
            self.tell(worker, messages.Returned(worker, interrupted=interrupted), messages.Settled(worker), now=now)

    def sent(self):
        taken, self.outbox[:] = [message for _, message in self.outbox], []
        return taken

    def outcome(self, now):
        """Once every worker is idle."""
        self.tick(now)
        for worker in list(self.attempt.busy):
            self.tell(worker, messages.Idle(), now=now)
        self.note_sealed(None, now)
        state = self.snapshot()
        assert codec.decode(codec.encode(state)) == state
        return state.endings[-1].failure


def progress(rank, step=1, polls=0):
    return messages.Progress(Pace(rank, step, None, 0, 0), step, polls=polls)


@given(st.permutations([0, 1, 2, "sigterm"]))
def test_success_needs_every_rank_to_return_before_any_sigterm(order):
    group = Group()
    for each in order:
        group.tell(1, SIGTERM) if each == "sigterm" else group.finish(each)
    assert (group.outcome(1) is None) == (order[-1] == "sigterm")


def test_no_rank_exits_until_all_have_returned_and_their_threads_are_done():
    group = Group()
    group.finish(0, 2)
    group.tell(1, messages.Returned(1))
    assert group.sent() == []
    group.tell(1, messages.Settled(1))
    assert [type(message) for message in group.sent()] == [messages.Release]


def test_a_worker_that_is_lost_after_its_rank_returned_is_still_a_loss():
    group = Group()
    group.finish(0, 1, 2)
    group.lose(1, "closed its connection", 1)
    assert group.outcome(1).cause == "lost"


def test_handing_over_may_take_long_and_is_still_a_success():
    group = Group(startup_timeout=60)
    group.finish(0, 1, 2)
    for worker in range(SIZE):
        group.tell(worker, messages.Idle())
    group.tick(3000)
    group.note_sealed(None, 3000)
    assert (group.phase, group.snapshot().endings[-1].failure) == ("ended", None)


@given(st.permutations(range(SIZE)), st.sampled_from(["exception", "signal", "out_of_memory", "exit"]))
def test_the_cause_comes_before_its_consequences(order, cause):
    group = Group()
    for position, rank in enumerate(order):
        failure = Failure(cause if rank == 2 else "exception", "failed", rank, rank, secondary=rank != 2)
        group.tell(rank, messages.Failed(failure), now=position * 0.5)
    assert group.outcome(2).rank == 2


@given(st.lists(st.integers(1, 20), min_size=SIZE, max_size=SIZE))
def test_preempted_turns_true_at_the_same_call_on_every_rank(calls_so_far):
    group, sessions = Group(), [_session.Session() for _ in range(SIZE)]
    group.tell(1, SIGTERM)
    for rank, (session, calls) in enumerate(zip(sessions, calls_so_far, strict=True)):
        assert not any(session.preempted() for _ in range(calls))
        group.tell(rank, messages.Polls(rank, session.hold(), listening=True))
    _, stop = group.sent()
    for session in sessions:
        session.stop_at(stop.poll)
        next(filter(None, iter(session.preempted, None)))
    assert {session.polls for session in sessions} == {max(calls_so_far) + 1}


@pytest.mark.parametrize("listening", [True, False])
def test_a_group_waits_for_a_checkpoint_only_if_some_rank_can_write_one(listening):
    group = Group()
    group.tell(0, SIGTERM)
    for rank in range(SIZE):
        group.tell(rank, messages.Polls(rank, 0, listening and rank == 0))
    group.tick(20)
    assert (group.attempt.state == "aborting") != listening
    assert group.outcome(29).cause == "preempted"


def test_output_is_progress_only_until_ranks_report():
    group = Group(stall_timeout=10)
    group.tell(0, messages.Ping(printed=True), now=9)
    group.tell(0, progress(0), now=18)
    group.tell(0, messages.Ping(printed=True), now=27)
    assert group.sent() == []
    group.tick(29)
    assert [type(message) for message in group.sent()] == [messages.DumpStacks]
    assert group.outcome(100).cause == "stall"


def test_a_stall_that_is_a_dead_node_counts_as_a_loss():
    group = Group(stall_timeout=5)
    group.tick(6)
    for rank in (0, 2):
        group.tell(rank, messages.Stack(rank, "all_reduce"), now=6)
    group.tick(20)
    group.lose(1, "has been silent", now=22)
    assert group.outcome(23).cause == "lost"


def test_by_default_a_silent_group_gets_a_warning_that_names_the_rank_outside_the_collective():
    group = Group(framework="pytorch")
    group.tick(301)
    for rank, place in enumerate(["/torch/distributed/c10d.py", "/torch/distributed/c10d.py", "/code/reading.py"]):
        group.tell(rank, messages.Stack(rank, f'File "{place}", line 1'), now=301)
    (warning,) = group.snapshot().warnings
    assert ("Rank 2" in warning, "reading.py" in warning, group.phase) == (True, True, "training")


def test_a_worker_joins_once():
    group = Group(present=1)
    assert [group.admits(worker) for worker in (0, 1, 3, "1")] == [False, True, False, False]


def test_storage_that_is_away_at_a_restart_is_waited_for_and_named():
    group = Group(max_restarts=1)
    group.tell(1, messages.Failed(Failure("exception", "failed", 1, 1)))
    group.outcome(1)
    group.storage_trouble = "No space left"
    group.tick(500)
    assert "No space left" in group.snapshot().notice
    group.storage_trouble = ""
    assert group.started(501).attempt == 2


def test_an_elastic_group_starts_short_and_grows_after_a_checkpoint_at_no_cost():
    group = Group(present=2, num_workers=4, min_workers=2, max_preemptions=0)
    assert group.first.workers == (0, 1)
    group.arrive(2, 5), group.arrive(3, 5)
    group.tick(9)
    assert group.sent() == [], "ranks that never ask preempted() would lose their work"
    group.tell(0, progress(0, polls=1), now=9)
    assert group.sent() == [messages.Hold(signal=False)]
    group.finish(0, 1, now=10, interrupted=True)
    assert group.outcome(10).cause == "resized"
    assert group.started(10).workers == (0, 1, 2, 3)


def test_an_elastic_group_takes_only_sizes_that_divide_the_batch_and_keeps_spares():
    group = Group(present=4, num_workers=4, min_workers=1)
    group.tell(0, messages.BatchSize(64))
    group.lose(1, "closed its connection", 1)
    group.outcome(1)
    assert group.started(1).workers == (0, 2)
    group.lose(2, "closed its connection", 2)
    group.outcome(2)
    assert group.started(10).workers == (0, 3)


def test_a_batch_that_no_size_divides_ends_the_run_with_the_cure():
    group = Group(min_workers=2, max_restarts=9)
    group.tell(0, messages.BatchSize(7))
    assert "No number of workers from min_workers (2)" in group.outcome(1).summary
    assert group.phase == "ended"


@given(st.integers(1, 5000))
def test_a_curve_is_bounded_and_keeps_both_ends(count):
    seen = Progress()
    for rank in (1, 0, 2):
        seen.add(progress(rank)._replace(points=(("loss", tuple((step, rank) for step in range(count))),)), 0)
    ((_, curve),) = seen.details().curves
    assert (curve[0], curve[-1], seen.metrics()) == ((0, 0), (count - 1, 0), (("loss", 0),))
    assert min(count, 500) <= len(curve) <= 1001


def test_a_rare_metric_is_not_thinned_away_by_a_frequent_one():
    session, seen = _session.Session(), Progress()
    for step in range(1, 20_001):
        session.report(step, {"loss": 1.0, **({"eval_loss": 2.0} if step % 1999 == 0 else {})})
        if step % 5000 == 0:
            seen.add(session.take_progress(0), 0)
    assert [step for step, _ in dict(seen.details().curves)["eval_loss"]] == list(range(1999, 20_000, 1999))


@pytest.mark.parametrize("arguments", [{"loss": [1, 2]}, {"loss": None}, {"step": 1.5}])
def test_report_refuses_what_is_not_a_number_even_in_a_group_of_one(arguments):
    with pytest.raises(TypeError, match=r"worker\.report needs"):
        report(**arguments)
