"""Runs a real Tuner in the pipeline of a Training."""

import json
from pathlib import Path
from unittest import mock

import keras_tuner
from tfx import v1 as tfx

import tfx_k8s_trainer
from tests.support.training import Training
from tfx_k8s_trainer._protocol.folder import RunFolder
from tfx_k8s_trainer._protocol.trials import Trials


def choices(**values):
    space = keras_tuner.HyperParameters()
    for name, listed in values.items():
        space.Choice(name, list(listed))
    return space


class Tuning(Training):
    """`search` holds the Tuner's further arguments."""

    def __init__(self, root, args, source, **search):
        super().__init__(root, args, source)
        self.search = search

    def run(self):
        examples = self.importer()
        tuner = tfx_k8s_trainer.Tuner(
            examples=examples.outputs["result"],
            training_args=self.args,
            custom_config={"control": str(self.control)},
            **self._code,
            **self.search,
        )
        with mock.patch("sys.argv", ["pytest"]):
            tfx.orchestration.LocalDagRunner().run(
                tfx.dsl.Pipeline("test", str(self.root), self._connection(), [examples, tuner])
            )

    def folder(self):
        return RunFolder(str(next(self.root.glob("Tuner/runs/*"), self.root)))

    def trials(self):
        """As the workers have stored them so far."""
        return Trials(self.folder()).read()

    def record(self):
        return json.loads(Path(self.folder().record).read_text())

    def best(self):
        (artifact,) = self.artifacts("HyperParameters")
        (path,) = Path(artifact.uri).iterdir()
        return json.loads(path.read_text())

    def results(self):
        (artifact,) = self.artifacts("TunerResults")
        return json.loads(Path(artifact.uri, "tuner_results.json").read_text())
