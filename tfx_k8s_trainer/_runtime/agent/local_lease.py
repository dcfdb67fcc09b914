"""Ends a local worker once the driver has stopped renewing its lease, and removes the launch's folder.

It is a thread of the agent. On Kubernetes the Job does both.
"""

from __future__ import annotations

import fcntl
import os
import shutil
import signal
import time
from collections.abc import Callable

from tfx_k8s_trainer import _debug
from tfx_k8s_trainer._protocol.job_spec import LEASE_FILE


def keep(folder: str, grace: float, end_children: Callable[[], None]) -> Callable[[], None]:
    """Returns what to call on the way out. The driver and each agent hold a shared lock on the launch's folder."""
    lock = os.open(folder, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_SH)

    def release() -> None:
        fcntl.flock(lock, fcntl.LOCK_UN)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return  # whoever leaves last removes it
        shutil.rmtree(folder, ignore_errors=True)

    def watch() -> None:
        with _debug.swallowed(FileNotFoundError):
            while os.path.getmtime(os.path.join(folder, LEASE_FILE)) > time.time():
                time.sleep(1)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(grace)
        end_children()
        release()
        os._exit(1)

    _debug.start_thread(watch, lambda error: os._exit(1))
    return release
