"""Times two pods from the call to their first all-reduce and to the return, against a hand-written Job."""

import functools
from collections.abc import Iterator

from benchmarks.harness import hand_written, on_cluster, ours, tfx_pods
from benchmarks.harness.session import Figures, Session
from benchmarks.harness.tables import Target, breakdown, column, compared, comparison
from benchmarks.harness.trial import Trial

_JOB = "Hand-written Job"


def _measure(framework: str, session: Session, variant: str = "") -> Iterator[str]:
    with session.cluster.namespace() as namespace:

        def timed(runner: on_cluster.Runner) -> Figures:
            trial = Trial(namespace.root, f"all_reduce_{framework}{variant}", framework, workers=2)
            return on_cluster.timeline(session.cluster, namespace, runner, trial)

        results = session.in_turn({"Ours": lambda: timed(ours.run), _JOB: lambda: timed(hand_written.run)}, rounds=3)

        def row(measure: str, mark: str, limit: float) -> list[str]:
            return compared(measure, *(column(side, mark) for side in results.values()), Target("at most", limit))

        yield comparison(
            _JOB,
            row(f"{framework}: call to return, s", "returned", 0.7 if variant else 0.8),
            row(f"{framework}: submission to first all-reduce, s", "first all-reduce", 1.15),
        )
        if (
            framework == "tensorflow" and not variant
        ):  # this peer imports all of TFX whatever the framework, so once will do
            results["`run_executor` pods (one round)"] = [timed(tfx_pods.run)]
        yield breakdown(results)


tensorflow, jax, pytorch = (functools.partial(_measure, name) for name in ("tensorflow", "jax", "pytorch"))
late_import = functools.partial(_measure, "tensorflow", variant="_late")
