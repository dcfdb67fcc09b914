"""Runs `gated_model` in a sandbox with its root on a mount, so that a test can break the mount at one phase."""

import importlib
import json
import sys
import time
from pathlib import Path

import tfx_k8s_trainer
from dev.stores import mounts
from tests.support.waiting import wait_for
from tfx_k8s_trainer._protocol import job_spec

MODULES = Path(__file__).parents[1] / "modules" / "stores"


def load(name):
    """As a top-level module, so that only its own folder is sent to the workers."""
    if str(MODULES) not in sys.path:
        sys.path.append(str(MODULES))
    return importlib.import_module(name)


gated_model = load("gated_model")


def twin():
    """The model's files, from the same steps without the product."""
    import torch

    weights = torch.arange(4.0)
    for step in range(1, gated_model.STEPS + 1):
        weights = gated_model.learn(weights, step)
    return dict.fromkeys(gated_model.MODEL_FILES, weights.tolist())


class GatedRun:
    def __init__(self, sandbox, folder, phase):
        """`folder` gets the gate, the export and the mount."""
        self.sandbox = sandbox
        self.phase = phase
        self.gate = folder / "gate"
        for name in gated_model.MODEL_FILES:
            (self.gate / name).mkdir(parents=True)
        self.export = folder / "export"
        self.mount = mounts.network_mount(sandbox, self.export, folder / "mount")

    def start(self, args):
        args = {"framework": "pytorch", "max_restarts": int(self.phase == "restore"), **args}
        self.driver = self.sandbox.start(_drive, f"{self.mount.root}/root", self.phase, str(self.gate), args)

    def wait_at_gate(self, name=""):
        """Returns whether the run has reached it, and has not ended before."""
        reached = self.gate / name / "reached"
        wait_for(lambda: reached.exists() or self.driver.process.poll() is not None, f"the phase {self.phase}", 300)
        return reached.exists()

    def open_gate(self, name=""):
        (self.gate / name / "open").touch()
        self._opened_at = time.monotonic()

    def finish(self, timeout):
        """Sets `error` or `model`, and the `seconds` from the gate's opening to the end of the driver's process."""
        self.error = None
        self.model = None
        try:
            folder = self.driver.result(timeout)
        except (tfx_k8s_trainer.ConfigError, tfx_k8s_trainer.TrainingError) as error:
            self.error = error
        else:
            stored = self.export / Path(folder).relative_to(self.mount.path)  # not what lies under the mount
            self.model = {path.name: json.loads(path.read_text()) for path in stored.glob("*.json")}
        self.seconds = time.monotonic() - self._opened_at


def _drive(root, phase, gate, args):
    """Returns the model's folder."""
    config = {"phase": phase, "gate": gate}
    if phase == "publish":  # Only TFX's components copy the result.
        from tests.support import direct

        gated_model.wait_at_first(gate, gated_model.makes_file_in(f"{root}/Trainer/model/"))
        model, _ = direct.do(root, args, custom_config=config, module_file=gated_model.__file__)
        return f"{model.uri}/Format-Serving"
    if phase == "claim":
        gated_model.wait_at_first(gate, gated_model.makes_file_in("/owners/"))
    if phase == "start":
        gated_model.wait_at_first(gate, _starts_a_worker)
    return tfx_k8s_trainer.run(gated_model.train, config, root=root, training_args=args).output_dir


def _starts_a_worker(event, arguments):
    return event == "subprocess.Popen" and str(arguments[1][-1]).endswith(job_spec.ARCHIVE_FILE)
