"""A worker that works by itself: what it tells its own ranks, and what it tells the hub."""

import pytest

from tests.support import plans
from tfx_k8s_trainer._protocol import messages as said
from tfx_k8s_trainer._protocol.causes import Failure
from tfx_k8s_trainer._runtime.agent import environment, trial_runner
from tfx_k8s_trainer._runtime.coordinator.attempt import Attempt

WORKER = 2
CRASH = Failure("exception", "raised ValueError", WORKER, 0)
KILLED = Failure("signal", "was killed by SIGKILL", WORKER, 0)


def briefing(placement=None, **args):
    made = plans.briefing(placement, **{"num_workers": 3, **args})
    return made._replace(task=made.task._replace(is_solo=True))


class Solo(trial_runner.Solo):
    def __init__(self, **args):
        self.to_agent, self.to_hub, self.briefing = [], [], briefing(**args)
        super().__init__(self.briefing, WORKER, self.to_agent.append, self.to_hub.append)
        self.start(1)
        assert self.to_agent.pop().membership.workers == (WORKER,)

    def start(self, attempt):
        self.obey(said.Start(self.briefing.membership(attempt), "output"), 0)

    def tell(self, *news, now=0):
        for message in news:
            self.hear(message, now)

    def end_round(self, value):
        self.tell(said.Returned(0, value), said.Settled(0), said.Idle())

    def fail_round(self, failure):
        self.tell(said.Failed(failure), said.Idle())


@pytest.mark.parametrize("loses_the_hub", [False, True])
def test_a_round_goes_on_when_another_worker_is_lost(loses_the_hub):
    worker, tally = Solo(), said.Tally(7, 5)
    worker.tell(tally)
    for order in [] if loses_the_hub else [said.Hold(signal=True), said.StopAt(1), said.Abort()]:
        worker.obey(order, 0)
    worker.lose_hub()
    worker.start(2)
    assert worker.to_agent == []
    assert worker.to_hub == [tally, *([] if loses_the_hub else [said.Polls(WORKER, 0, False), said.Idle()]), tally]


def test_rounds_follow_each_other_without_a_hub_and_each_new_attempt_hears_that_they_are_over():
    worker = Solo()
    worker.lose_hub()
    worker.end_round("false")
    worker.end_round("true")
    assert [type(order) for order in worker.to_agent] == [said.Release, said.Start, said.Release]
    assert worker.to_hub == []
    for attempt in (2, 3):
        worker.start(attempt)
        worker.obey(said.Release(), 0)
    assert worker.to_hub == [said.Returned(WORKER), said.Settled(WORKER), said.Idle()] * 2


def test_a_failure_is_handed_on_until_a_round_has_recorded_it():
    worker = Solo()
    worker.tell(said.Tally(7, 5))
    worker.fail_round(CRASH)
    worker.fail_round(KILLED)
    worker.tell(said.Tally(8, 6))
    worker.end_round("false")
    setbacks = [order.setback for order in worker.to_agent if isinstance(order, said.Start)]
    assert setbacks == [said.Setback(7, CRASH), said.Setback(7, CRASH), None]
    assert {type(message) for message in worker.to_hub} == {said.Tally}


@pytest.mark.parametrize(("failure", "rounds"), [(CRASH, 1), (KILLED, 4)])
def test_rounds_that_fail_before_taking_any_work_end_the_run(failure, rounds):
    worker = Solo()
    for _ in range(rounds):
        assert worker.to_hub == []
        worker.fail_round(failure)
    assert worker.to_hub == [said.Failed(failure._replace(cause="invalid", rank=WORKER))]
    assert worker.to_agent[-1] == said.Abort()


def test_a_worker_that_is_preempted_keeps_the_hub_waiting_until_its_round_has_saved():
    worker = Solo()
    worker.tell(said.Signalled(leaving=True), said.Polls(0, 3, listening=True))
    worker.obey(said.Hold(signal=True), 0)
    assert worker.to_hub[-1] == said.Polls(WORKER, 0, listening=True)
    worker.tell(said.Returned(0, interrupted=True), said.Settled(0), said.Idle())
    assert worker.to_agent == [said.Hold(signal=True), said.StopAt(4), said.Release()]
    assert worker.to_hub[-2:] == [said.Polls(WORKER, 0, listening=False), said.Idle()]


def test_the_hub_counts_everybodys_work_and_leaves_stalls_to_the_workers():
    made, sent = briefing(stall_timeout=5), []
    attempt = Attempt(made, made.membership(1), lambda *message: sent.append(message), 0)
    for now, (worker, done) in enumerate([(0, 3), (2, 9), (1, 8)]):
        attempt.receive(worker, said.Tally(0, done, (("best_loss", 1 / done),)), now)
    attempt.tick(1000)
    assert (attempt.progress.steps, attempt.progress.metrics()) == ((3, 0, 9, 1), (("best_loss", 1 / 9),))
    assert (attempt.state, sent) == ("running", [])


@pytest.mark.parametrize("framework", ["jax", "pytorch", "tensorflow"])
def test_its_ranks_meet_on_loopback_at_its_own_port(framework):
    made = briefing({"ports": (3000, 3001, 3002)}, framework=framework)
    variables = str(environment.for_rank(made, said.Start(made.membership(1, (WORKER,)), ""), 0, {}, None))
    assert [text for text in ("127.0.0.1", "3002", "host-", "3000") if text in variables] == ["127.0.0.1", "3002"]
