"""Runs a real Trainer, under LocalDagRunner and with ML Metadata, in this thread, another thread or a process."""

import json
import multiprocessing
import os
import sys
import textwrap
import threading
import uuid
from concurrent.futures import Future
from pathlib import Path
from unittest import mock

import ml_metadata
from ml_metadata.proto import metadata_store_pb2
from tfx import v1 as tfx
from tfx.dsl.compiler import compiler, constants
from tfx.orchestration.portable import runtime_parameter_utils

import tfx_k8s_trainer
from tests.support.waiting import wait_for

TIMEOUT_SECONDS = 240
_SCRIPTED = str(Path(__file__).parents[1] / "modules" / "scripted")


class Training:
    """By default it trains tests/modules/scripted, which goes on until `finish`. `source` is another module's text."""

    def __init__(self, root, args, source=None):
        self.root = Path(root) / f"pipeline-{uuid.uuid4().hex[:6]}"
        self.control = self.root / "control"
        self.control.mkdir(parents=True)
        self.control.chmod(0o777)
        for split in ("train", "eval"):
            (self.root / "examples" / f"Split-{split}").mkdir(parents=True)
        self.args = args
        self._code = {"run_fn": "scripted_training.run_fn"}
        if source:
            (self.root / "code").mkdir()
            (self.root / "code" / "module.py").write_text(textwrap.dedent(source))
            self._code = {"module_file": str(self.root / "code" / "module.py")}
        self._outcome = None
        self.is_new_each_time = False  # a pipeline run, as when a user starts it again

    @classmethod
    def on(cls, namespace, source=None, **args):
        """Two workers in a test namespace."""
        return cls(namespace.root, {**namespace.args, "num_workers": 2, **args}, source)

    def __getstate__(self):
        return {**vars(self), "_outcome": None}

    def importer(self):
        return tfx.dsl.Importer(
            source_uri=str(self.root / "examples"),
            artifact_type=tfx.types.standard_artifacts.Examples,
            properties={"split_names": '["train", "eval"]'},
            custom_properties={"payload_format": "FORMAT_TF_EXAMPLE"},
        )

    def run(self):
        """Returns the published Model. Running it again is the same step of the same pipeline run."""
        if _SCRIPTED not in sys.path:
            sys.path.append(_SCRIPTED)
        examples = self.importer()
        trainer = tfx_k8s_trainer.Trainer(
            examples=examples.outputs["result"],
            train_args=tfx.proto.TrainArgs(num_steps=1000),
            training_args=self.args,
            custom_config={"control": str(self.control)},
            **self._code,
        )
        pipeline = tfx.dsl.Pipeline(
            "test", str(self.root), components=[examples, trainer], metadata_connection_config=self._connection()
        )
        if self.is_new_each_time:
            with mock.patch("sys.argv", ["pytest"]):
                tfx.orchestration.LocalDagRunner().run(pipeline)
            return max(self.artifacts("Model"), key=lambda model: model.id)  # another run may have left one too
        trainer._resolve_pip_dependencies(str(self.root))
        compiled = compiler.Compiler().compile(pipeline)
        runtime_parameter_utils.substitute_runtime_parameter(compiled, {constants.PIPELINE_RUN_ID_PARAMETER_NAME: "1"})
        tfx.orchestration.LocalDagRunner().run_with_ir(compiled)
        return self.model()

    def start(self):
        """Runs in a thread; see `result` and `error`."""
        outcome = self._outcome = Future()

        def run():
            try:
                outcome.set_result(self.run())
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return self

    def spawn(self, uid=None):
        """Runs in a multiprocessing.Process, to send signals to. If it raises, `control / "error"` has the text."""
        return spawn(_run_alone, self, dict(os.environ), uid)

    def result(self):
        return self._outcome.result(TIMEOUT_SECONDS)

    def error(self, kind=tfx_k8s_trainer.TrainingError):
        """The text of the error that the run must end in. Also checks that MLMD has a failure and no model."""
        error = self._outcome.exception(TIMEOUT_SECONDS)
        assert isinstance(error, kind), repr(error)
        self.assert_failed()
        return str(error)

    def is_running(self):
        return not self._outcome.done()

    def started(self, rank=0, attempt=1):
        """Waits for a scripted rank to train, and returns its context, `first_step`, `pid`, `uid` and `env`."""
        path = self.control / f"started-{attempt}-{rank}"
        wait_for(lambda: path.exists() or self._check_running(), f"rank {rank} in attempt {attempt}", TIMEOUT_SECONDS)
        return json.loads(path.read_text())

    def _check_running(self):
        if self._outcome and self._outcome.done():
            raise AssertionError(f"The run has ended: {self._outcome.exception()}")

    def order(self, rank, source):
        """Has a scripted rank run this Python once, at its next step. It sees fn_args, os, time and worker."""
        draft = self.control / "draft"
        draft.write_text(textwrap.dedent(source))
        draft.rename(self.control / f"order-{rank}")
        return self

    def step(self):
        """The last group status that the coordinator has stored."""
        steps = json.loads((self.run_dir / "group" / "state.json").read_text())[1]["steps"]
        return steps["last"] if steps else 0

    def finish(self):
        (self.control / "finish").touch()
        return self

    @property
    def run_dir(self):
        (folder,) = wait_for(lambda: list(self.root.glob("Trainer/runs/*")), "the run folder", TIMEOUT_SECONDS)
        return folder

    def record(self):
        return json.loads((self.run_dir / "run.json").read_text())

    def outcomes(self):
        return [attempt["outcome"] for attempt in self.record()["attempts"]]

    def log(self, rank, attempt=1):
        return (self.run_dir / f"attempt-{attempt}" / "logs" / f"rank-{rank}.log").read_text(errors="replace")

    def model(self):
        (model,) = self.artifacts("Model")
        return model

    def saved(self):
        """What the scripted run_fn saved as its model."""
        return json.loads(Path(self.model().uri, "Format-Serving", "model.json").read_text())

    def properties(self):
        values = self.model().custom_properties.items()
        return {name: getattr(value, value.WhichOneof("value")) for name, value in values}

    def artifacts(self, kind):
        found = ml_metadata.MetadataStore(self._connection()).get_artifacts_by_type(kind)
        return [artifact for artifact in found if artifact.state == metadata_store_pb2.Artifact.LIVE]

    def assert_failed(self):
        executions = ml_metadata.MetadataStore(self._connection()).get_executions()
        assert max(executions, key=lambda each: each.id).last_known_state == metadata_store_pb2.Execution.FAILED
        assert self.artifacts("Model") == []
        assert list(self.root.glob("Trainer/model/*/*")) == []

    def _connection(self):
        return tfx.orchestration.metadata.sqlite_metadata_connection_config(str(self.root / "metadata.db"))


def spawn(function, *arguments):
    """A process that has TFX imported already."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [__name__, "tests.support.direct", "tfx_k8s_trainer._components.trainer", "kubernetes"]
    )
    process = context.Process(target=function, args=arguments, daemon=True)
    process.start()
    return process


def _run_alone(training, environment, uid):
    os.environ.clear()
    os.environ.update(environment)
    if uid is not None:
        os.setgid(uid)
        os.setuid(uid)
    try:
        training.run()
    except Exception as error:
        (training.control / "error").write_text(f"{type(error).__name__}: {error}")
        sys.exit(1)
