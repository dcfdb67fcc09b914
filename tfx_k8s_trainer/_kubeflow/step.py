"""The command of each step on open-source Kubeflow Pipelines, started through `tfx_k8s_trainer.kubeflow`.

It calls TFX's entry point, and has `messages` translate the input and the output. TFX runs in this process and on its
main thread, so that a signal reaches the step's executor.
"""

from __future__ import annotations

import argparse
import json
import posixpath
from typing import Any

from absl import app
from google.protobuf import json_format
from kfp.pipeline_spec import pipeline_spec_pb2
from tfx.dsl.io import fileio
from tfx.orchestration.kubeflow.v2.container import kubeflow_v2_entrypoint_utils, kubeflow_v2_run_executor
from tfx.orchestration.kubeflow.v2.file_based_example_gen import driver as example_gen_driver
from tfx.orchestration.portable import outputs_utils

from tfx_k8s_trainer import _storage
from tfx_k8s_trainer._errors import ConfigError
from tfx_k8s_trainer._kubeflow import messages


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--folder", required=True, help="this step's folder in TFX's pipeline root")
    parser.add_argument("--find_span", action="store_true", help="first run ExampleGen's pre-cache hook")
    parser.add_argument("--executor_class_path", required=True)
    parser.add_argument("--json_serialized_invocation_args", required=True)
    parser.add_argument("--json_serialized_inputs_spec_args", required=True)
    args, beam_args = parser.parse_known_args(argv)

    from_kfp = json.loads(args.json_serialized_invocation_args)
    for_tfx = messages.input_for_tfx(from_kfp, json.loads(args.json_serialized_inputs_spec_args), args.folder)
    _check_user_module(for_tfx)
    _start_afresh(for_tfx)
    if args.find_span:
        args.json_serialized_invocation_args = json.dumps(for_tfx)
        example_gen_driver.main(args)
        for key, listed in _read_output(for_tfx)["artifacts"].items():
            metadata = for_tfx["outputs"]["artifacts"][key]["artifacts"][0].setdefault("metadata", {})
            metadata.update(listed["artifacts"][0]["metadata"])
    args.json_serialized_invocation_args = json.dumps(for_tfx)
    kubeflow_v2_run_executor.main((args, beam_args))
    for_kfp = messages.output_for_kfp(_read_output(for_tfx), from_kfp)
    _storage.write(from_kfp["outputs"]["outputFile"], json.dumps(for_kfp).encode())


def _check_user_module(message: dict[str, Any]) -> None:
    parameters = message.get("inputs", {}).get("parameterValues", {})
    for name in ("module_path", "baseline_module_path"):
        wheel = parameters.get(name, "").partition("@")[2]
        if wheel and not fileio.exists(wheel):
            raise ConfigError(
                f"{wheel} is missing. TFX wrote it on the machine that compiled the pipeline: compile where the "
                "pipeline root is mounted, or copy that machine's _wheels folder into the root."
            )


def _start_afresh(message: dict[str, Any]) -> None:
    """Drops what an earlier try wrote to the outputs. The checkpoints are beside them, and stay."""
    outputs = json_format.ParseDict(message, pipeline_spec_pb2.ExecutorInput(), ignore_unknown_fields=True).outputs
    artifacts = kubeflow_v2_entrypoint_utils.parse_raw_artifact_dict(outputs.artifacts)
    for path in [outputs.output_file, *(artifact.uri for listed in artifacts.values() for artifact in listed)]:
        if fileio.exists(path):
            (fileio.rmtree if fileio.isdir(path) else fileio.remove)(path)
    fileio.makedirs(posixpath.dirname(outputs.output_file))
    outputs_utils.make_output_dirs(artifacts)


def _read_output(message: dict[str, Any]) -> dict[str, Any]:
    with fileio.open(message["outputs"]["outputFile"], "rb") as file:
        return dict(json.loads(file.read()))


def run_as_program() -> None:
    """Sets up absl's flags and logging first, as TFX's own entry point does."""
    app.run(lambda argv: main(argv[1:]), flags_parser=lambda argv: app.FLAGS(argv, known_only=True))
