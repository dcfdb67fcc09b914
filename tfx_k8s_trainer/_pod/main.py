"""The entry point of the archive that travels with a job: the agent, or with the argument "rank" one of its ranks."""

from __future__ import annotations

import os
import signal
import sys


def main() -> None:
    archive = os.path.abspath(sys.argv[0])
    if sys.argv[1:2] == ["rank"]:
        from tfx_k8s_trainer._pod import rank

        rank.main(archive, rank=int(sys.argv[2]), link_descriptor=int(sys.argv[3]), scratch=sys.argv[4])
    else:
        # Process 1 ignores signals that have no handler, and before joining there is nothing to save.
        signal.signal(signal.SIGTERM, lambda *_: os._exit(128 + signal.SIGTERM))
        from tfx_k8s_trainer._pod import lifetime

        os._exit(lifetime.run_worker(archive))
