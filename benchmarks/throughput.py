"""Steps a second on two PyTorch pods that print a line at every step. Ours also report, and ask about preemption."""

from collections.abc import Iterator

from benchmarks.harness import hand_written, on_cluster, ours
from benchmarks.harness.session import Figures, Session
from benchmarks.harness.tables import Target, column, compared, comparison
from benchmarks.harness.trial import Trial


def measure(session: Session) -> Iterator[str]:
    steps = 20 if session.smoke else 500
    with session.cluster.namespace() as namespace:

        def pace(runner: on_cluster.Runner, steps: int) -> Figures:
            trial = Trial(namespace.root, "logged_steps", "pytorch", 2, steps=steps, reports=runner is ours.run)
            on_cluster.timeline(session.cluster, namespace, runner, trial)
            return {"steps a second": 1 / trial.marks()["seconds a step"]}

        results = session.in_turn(
            {"ours": lambda: pace(ours.run, steps), "Job": lambda: pace(hand_written.run, steps)},
            rounds=3,
            warm_up={"ours": lambda: pace(ours.run, 1), "Job": lambda: pace(hand_written.run, 1)},
        )
    paces = (column(side, "steps a second") for side in results.values())
    yield comparison("Hand-written Job", compared(f"Steps a second, over {steps}", *paces, Target("at least", 0.98)))
