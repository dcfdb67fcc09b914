"""Times 64 real pods against a hand-written Job, with a run_fn that imports no framework.

On both sides each pod has a Service, as TensorFlow needs.
"""

import functools
from collections.abc import Callable, Iterator

from benchmarks.harness import hand_written, on_cluster, ours
from benchmarks.harness.session import Figures, Session
from benchmarks.harness.tables import Target, breakdown, column, compared, comparison
from benchmarks.harness.trial import Trial

_RUNNERS = {"Ours": ours.run, "Hand-written Job": hand_written.run}


def measure(session: Session) -> Iterator[str]:
    workers = 4 if session.smoke else 64
    with session.cluster.namespace() as namespace:

        def timed(runner: on_cluster.Runner, size: int) -> Figures:
            trial = Trial(namespace.root, "meeting", "tensorflow", size)
            return on_cluster.timeline(session.cluster, namespace, runner, trial)

        def sides(size: int) -> dict[str, Callable[[], Figures]]:
            return {name: functools.partial(timed, runner, size) for name, runner in _RUNNERS.items()}

        results = session.in_turn(sides(workers), rounds=2, warm_up=sides(2))
    seconds = (column(side, "returned") for side in results.values())
    row = compared(f"{workers} pods: call to return, s", *seconds, Target("at most", 1.2))
    yield comparison("Hand-written Job", row)
    yield breakdown(results)
