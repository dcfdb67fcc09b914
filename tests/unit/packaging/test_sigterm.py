"""Kubernetes sends SIGTERM once, and process 1 of a container ignores it until it has a handler."""

import signal
import subprocess
import sys

from tests.support import plans
from tfx_k8s_trainer._packaging import bundle
from tfx_k8s_trainer._protocol.job_spec import JOB_SPEC_FILE

# Sends the signal as the package is first imported, while it is ignored as it would be in process 1.
START = """
import os, runpy, signal, sys

def on_event(event, arguments):
    if event == "import" and arguments[0] == "tfx_k8s_trainer":
        os.kill(os.getpid(), signal.SIGTERM)

signal.signal(signal.SIGTERM, signal.SIG_IGN)
sys.addaudithook(on_event)
runpy.run_path(sys.argv.pop(), run_name="__main__")
"""


def test_a_worker_that_is_still_importing_does_not_miss_sigterm(tmp_path):
    (tmp_path / "agent.zip").write_bytes(bundle.build())
    (tmp_path / JOB_SPEC_FILE).write_bytes(plans.job_spec().encode())
    worker = subprocess.run([sys.executable, "-I", "-c", START, str(tmp_path / "agent.zip")], check=False, timeout=60)
    assert worker.returncode == 128 + signal.SIGTERM
