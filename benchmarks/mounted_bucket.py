"""The requests that a quiet run makes of a bucket, when its root is mounted with Cloud Storage FUSE."""

import itertools
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness.session import Session
from benchmarks.harness.tables import Target, number, table
from dev.stores import buckets, mounts
from dev.stores.sandbox import Sandbox

_SETTLING_SECONDS = 5  # for the writes that follow the start


def measure(session: Session) -> Iterator[str]:
    seconds = 10 if session.smoke else 30
    rows = []
    for caches, workers in itertools.product((True, False), (1,) if session.smoke else (1, 4)):
        rate, total = requests(workers, caches, seconds)
        setting = ["default" if caches else "off", str(workers)]
        rows.append([*setting, number(total), number(rate), *Target("at most", 5, "").cells(rate)])
    yield table(
        ["Caches", "Workers", f"Requests in a run of {seconds} s", "A second, while it trains", "Target", "Met"], rows
    )


def requests(workers: int, caches: bool, seconds: float, checkout: Path | None = None) -> tuple[float, int]:
    """Those a second while every rank only sleeps, and all of the run's. `checkout` holds another build to measure."""

    def train() -> list[float]:
        time.sleep(_SETTLING_SECONDS)
        started = time.time()
        time.sleep(seconds)
        return [started, time.time()]

    def drive(root: str) -> list[float]:
        import sys

        if checkout:
            sys.path.insert(0, str(checkout))
        import tfx_k8s_trainer

        args = {"backend": "local", "framework": "pytorch", "num_workers": workers}
        return tfx_k8s_trainer.run(train, root=root, training_args=args).value

    with Sandbox.temporary() as sandbox:
        gcs = buckets.Gcs(sandbox)
        mount = mounts.bucket_mount(sandbox, gcs, sandbox.folder / "mount", caches=caches)
        started, ended = sandbox.call(drive, f"{mount.root}/team/project")
        served = gcs.requests()
    return sum(started <= request.time < ended for request in served) / (ended - started), len(served)
