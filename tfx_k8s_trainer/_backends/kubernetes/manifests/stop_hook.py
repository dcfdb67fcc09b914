"""The hook that holds SIGTERM back until a worker can take it. Pure.

The kubelet sends it once, and process 1 ignores it while Python starts. Such a pod would join the group, and be killed
in mid-training when its grace period is over.
"""

from __future__ import annotations

from tfx_k8s_trainer._backends.kubernetes.client.api import Object
from tfx_k8s_trainer._protocol.job_spec import ARCHIVE_FILE

_WAIT_FOR_A_HANDLER = f"""\
import time
if b"{ARCHIVE_FILE}" in open("/proc/1/cmdline", "rb").read():  # not so if the pod shares its processes
    for _ in range(500):
        masks = [line.split()[1] for line in open("/proc/1/status") if line.startswith(("SigBlk", "SigCgt"))]
        if any(int(mask, 16) & 0x4000 for mask in masks):  # SIGTERM's bit
            break
        time.sleep(0.01)
"""


def add(worker: Object, python: list[str]) -> None:
    """A hook of the user's own stays."""
    hook = {"exec": {"command": [*python, "-I", "-S", "-c", _WAIT_FOR_A_HANDLER]}}
    worker.setdefault("lifecycle", {}).setdefault("preStop", hook)
