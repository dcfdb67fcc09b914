"""Five runs that each need 60% of the nodes: submitted together, against one after another."""

import time
from collections.abc import Iterator

from benchmarks.harness import ours
from benchmarks.harness.session import Session
from benchmarks.harness.tables import Target, compared, comparison
from benchmarks.harness.trial import Trial
from tests.support import pods


def measure(session: Session) -> Iterator[str]:
    with session.cluster.namespace() as namespace:
        resource = pods.offer(session.cluster, namespace, places_a_node=5)
        template = pods.in_worker(resources={"limits": {resource: 1}})

        def seconds(batches: int, at_once: int) -> float:
            started = time.monotonic()
            for _ in range(batches):
                trials = [Trial(namespace.root, "waiting", "pytorch", 6, seconds=10) for _ in range(at_once)]
                for child in [ours.start(trial, namespace, pod_template=template) for trial in trials]:
                    child.result()
            return time.monotonic() - started

        ours.run(Trial(namespace.root, "waiting", "pytorch", 1, seconds=0), namespace)
        row = compared("Five runs of 10 s, s", [seconds(1, 5)], [seconds(5, 1)], Target("at most", 1.3))
    yield comparison("One after another", row, ours="Together")
