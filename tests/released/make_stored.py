"""Made the folder `stored`. It runs only on release 0.1.0, whose private names it uses:

mkdir /tmp/old && git archive f400ddb | tar -x -C /tmp/old
PYTHONPATH=/tmp/old .venv/bin/python tests/released/make_stored.py
"""

import os
import secrets
import shutil
import signal
import socket
from unittest import mock

import pytest
import steps

import tfx_k8s_trainer
from tfx_k8s_trainer import _cli
from tfx_k8s_trainer._engine import controller, run
from tfx_k8s_trainer._protocol.causes import Failure


def make_finished():
    settings = ["--set=backend=local", "--set=framework=jax", "--set=num_workers=2"]
    script = steps.PROGRAMS / "counting.py"
    _cli.main(["run", f"--root={steps.ROOT}/finished", *settings, str(script)], standalone_mode=False)


def make_failed():
    """Only a second launch has a history in its ticket, and the local backend never needs one by itself."""
    judge = controller.Controller._judge_launch

    def relaunch_after_the_first_crash(self, now):
        if self._view.snapshot and [it.attempt for it in self._view.snapshot.endings] == [1] and not relaunched:
            relaunched.append(True)
            return controller.Relaunch(Failure("preempted", "The workers' lease ran out, as it could not be renewed."))
        return judge(self, now)

    relaunched = []
    with (
        mock.patch.object(controller.Controller, "_judge_launch", relaunch_after_the_first_crash),
        pytest.raises(tfx_k8s_trainer.TrainingError, match=r"attempt \d fails"),
    ):
        steps.failed(execution=1)


def make_unpublished(step):
    def interrupt(*_):
        signal.raise_signal(signal.SIGINT)

    with mock.patch.object(run.Finished, "__init__", interrupt), pytest.raises(tfx_k8s_trainer.TrainingError):
        step(execution=1)


if __name__ == "__main__":
    assert tfx_k8s_trainer.__version__ == "0.1.0"
    for folder in (steps.ROOT, steps.STORED):
        shutil.rmtree(folder, ignore_errors=True)
    os.makedirs(steps.ROOT)
    random_hex = secrets.token_hex
    with (
        mock.patch.object(socket, "gethostname", return_value="released"),
        mock.patch.object(secrets, "token_hex", lambda size: "0" * 32 if size == 16 else random_hex(size)),  # the key
    ):
        make_finished()
        make_failed()
        make_unpublished(steps.unpublished)
        make_unpublished(steps.search)
    shutil.copytree(steps.ROOT, steps.STORED)
