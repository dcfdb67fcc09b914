"""From a rank's crash to the next all-reduce, against the same run's own start. Two PyTorch pods."""

import functools
from collections.abc import Iterator

from benchmarks.harness import on_cluster, ours
from benchmarks.harness.session import Figures, Session
from benchmarks.harness.tables import Target, breakdown, column, compared, comparison
from benchmarks.harness.trial import Trial

_AFTER_THE_CRASH = ("containers started", "run_fn entered", "first all-reduce")


def measure(session: Session) -> Iterator[str]:
    with session.cluster.namespace() as namespace:

        def crash() -> Figures:
            trial = Trial(namespace.root, "crash_once", "pytorch", workers=2)
            marks = on_cluster.timeline(session.cluster, namespace, functools.partial(ours.run, max_restarts=1), trial)
            return {"cold start": marks["cold start"], **{key: marks[key] - marks["crash"] for key in _AFTER_THE_CRASH}}

        rounds = session.in_turn({"ours": crash}, rounds=3)["ours"]
    seconds = column(rounds, "first all-reduce"), column(rounds, "cold start")
    row = compared("Until the first all-reduce, s", *seconds, Target("at most", 1.3))
    yield comparison("From the call", row, ours="From a crash")
    steps = [{key: figures[key] for key in _AFTER_THE_CRASH} for figures in rounds]
    yield breakdown({"Ours": steps}, "Seconds from the crash")
