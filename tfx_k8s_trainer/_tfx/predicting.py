"""The arguments that the Evaluator and the BulkInferrer share, and the run in which their workers predict.

Their executors build a `Request` here, and the driver runs it as the `prediction` task.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tfx.components.util import examples_utils
from tfx.types import artifact_utils
from tfx.types import standard_component_specs as keys
from tfx.types.component_spec import ExecutionParameter
from tfx.utils import path_utils

from tfx_k8s_trainer import _storage
from tfx_k8s_trainer._driver import publishing
from tfx_k8s_trainer._driver.run import Finished, finished
from tfx_k8s_trainer._errors import ConfigError
from tfx_k8s_trainer._protocol.folder import RunFolder
from tfx_k8s_trainer._runtime.tasks.prediction import STEPS, Model, Request
from tfx_k8s_trainer._tfx import arguments, definition, planning
from tfx_k8s_trainer.worker._data.options import Features, widths_of

BATCH_SIZE = 256
PARAMETERS = {
    **definition.PARAMETERS,
    keys.MODULE_FILE_KEY: ExecutionParameter(type=str, optional=True),
    keys.MODULE_PATH_KEY: ExecutionParameter(type=str, optional=True),
    "batch_size": ExecutionParameter(type=int),
    "features": ExecutionParameter(type=str),
    "columns": ExecutionParameter(type=str),
}
_READABLE = ("FORMAT_TF_EXAMPLE", "FORMAT_TF_SEQUENCE_EXAMPLE", "FORMAT_PARQUET")


def properties(
    module_file: object, training_args: object, batch_size: int, features: Features, columns: Sequence[str] | None
) -> dict[str, Any]:
    """The execution properties for `PARAMETERS`."""
    if not module_file:
        raise ConfigError("module_file must name the Python file that defines predict_fn.")
    if type(batch_size) is not int or batch_size < 1:
        raise ConfigError(f"batch_size must be a whole number from 1 up, not {batch_size!r}.")
    try:
        widths = widths_of(features)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"features is wrong: {error}") from None
    names_as_json("features", list(widths or ()))
    return {
        **definition.properties(training_args),
        keys.MODULE_FILE_KEY: module_file,
        "batch_size": batch_size,
        "features": json.dumps(widths),
        "columns": names_as_json("columns", columns),
    }


def names_as_json(argument: str, names: object) -> str:
    is_list = isinstance(names, (list, tuple)) and all(isinstance(name, str) and name for name in names)
    if names is not None and not is_list:
        raise ConfigError(f"{argument} must be a list of names, not {names!r:.80}.")
    return json.dumps(names)


def request(examples: list[Any], splits: Sequence[str], models: list[Model], given: Mapping[str, Any]) -> Request:
    """Without `splits`, for all that there are."""
    files: dict[str, list[str]] = {}
    for artifact in examples:
        if (payload := examples_utils.get_payload_format_string(artifact)) not in _READABLE:
            raise ConfigError(f"{artifact.uri} holds {payload}, and the workers read {', '.join(_READABLE)}.")
        for split in artifact_utils.decode_split_names(artifact.split_names):
            patterns = examples_utils.get_split_file_patterns([artifact], split)
            files.setdefault(split, []).extend(map(_storage.absolute, patterns))
    if not files:
        raise ConfigError("The examples have no splits. Give an Importer properties={'split_names': '[\"eval\"]'}.")
    if unknown := [split for split in splits if split not in files]:
        raise ConfigError(f"The examples have no split {unknown[0]!r}. Set example_splits to any of {sorted(files)}.")
    chosen = {split: files[split] for split in sorted(splits or files)}
    return Request(chosen, models, int(given["batch_size"]), *map(json.loads, (given["features"], given["columns"])))


def model_folder(artifacts: list[Any]) -> str:
    if len(artifacts) != 1:
        raise ConfigError(f"The step takes one model, and was given {len(artifacts)}. Check what produces it.")
    (model,) = artifacts
    return _storage.absolute(path_utils.serving_model_dir(model.uri, path_utils.is_old_model_artifact(model)))


@contextlib.contextmanager
def predicted(asked: Request, given: Mapping[str, Any], output_uri: str, context: Any) -> Iterator[Finished]:
    """As the driver's `finished`. The result's `output_dir` is laid out as an Examples artifact."""
    # So that the Trainer's arguments can be given as they are.
    args = arguments.read(given).model_copy(update={"num_ps": 0, "checkpoint_dir": None, "resume_from": None})
    step = planning.Step(args, output_uri, context)
    module = step.pack(given, "predict_fn")
    code = module.code
    data = {**module.names, "request": asked}
    inputs = (*(path for paths in asked.splits.values() for path in paths), *(it.folder for it in asked.models))
    task = code.task("prediction", data)._replace(total_steps=STEPS, joins_group=False)
    with finished(step.work(task, code, data, inputs)) as done:
        if len(done.files) != done.value["files"]:
            done.reject(
                f"The output has {len(done.files)} files, and should have {done.value['files']}. Check that the "
                "examples did not change during the run, and that predict_fn writes nothing to output_dir."
            )
        publishing.optionally("remove the shards' copies", lambda: _storage.remove(RunFolder(done.run_dir).checkpoints))
        yield done
