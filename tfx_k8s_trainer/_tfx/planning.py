"""Turns what TFX hands an executor into a plan."""

from __future__ import annotations

import hashlib
import json
import os
import posixpath
from typing import Any

import tensorflow as tf
from tfx import version

from tfx_k8s_trainer import _storage
from tfx_k8s_trainer._config.args import TrainingArgs
from tfx_k8s_trainer._plan import Plan, is_within, run_name
from tfx_k8s_trainer._pod.briefing import Task
from tfx_k8s_trainer._tfx.code import Code

_SET_BY_THE_RANK = ("serving_model_dir", "eval_model_dir", "model_run_dir", "custom_config", "data_accessor")
_PATHS = ("schema_path", "schema_file", "transform_graph_path", "transform_output", "base_model")


def step_folder(model_uri: str) -> str:
    """Beside the outputs, not in them: TFX deletes those when an executor raises."""
    parent, name = posixpath.split(_storage.absolute(model_uri))
    is_numbered = name.isdigit() and posixpath.basename(parent) == "model"  # <root>/<node>/model/<execution>
    return posixpath.dirname(parent) if is_numbered else parent


def make_task(code: Code, fn_args: Any, custom_config: Any, examples: list[Any]) -> Task:
    fields = {name: value for name, value in vars(fn_args).items() if name not in _SET_BY_THE_RANK}
    fields.update({name: _storage.absolute(fields[name]) for name in _PATHS if fields.get(name)})
    fields.update(
        {name: [_storage.absolute(pattern) for pattern in fields[name]] for name in ("train_files", "eval_files")}
    )
    return Task(code.module, code.function, fields, custom_config or "null", [each.to_json_dict() for each in examples])


def make_plan(args: TrainingArgs, task: Task, model_uri: str, context: Any) -> Plan:
    model_uri, folder = _storage.absolute(model_uri), step_folder(model_uri)
    pipeline = getattr(getattr(context, "pipeline_info", None), "id", "")
    node = getattr(getattr(getattr(context, "pipeline_node", None), "node_info", None), "id", "")
    # Two claims can be mounted at the same path, so a path alone does not say which output this is.
    storage = [source for path, source in args.volumes.items() if is_within(model_uri, path)]
    identity = json.dumps([model_uri, storage], sort_keys=True)
    name = run_name(f"{pipeline[:18]}-{node or posixpath.basename(folder)}", identity)
    lineage = json.dumps([getattr(context, "pipeline_run_id", None), task.fn_args["train_files"]])
    return Plan(
        name=name,
        args=args,
        task=task,
        run_dir=_storage.join(folder, "runs", name),
        default_image=f"tensorflow/tfx:{version.__version__}",
        lineage=hashlib.sha256(lineage.encode()).hexdigest()[:16],
        uninherited=_leaked_variables(),
    )


def _leaked_variables() -> tuple[str, ...]:
    """tensorflow_transform sets this on import. Here it comes too late to matter; in a child it would switch Keras."""
    if "TF_USE_LEGACY_KERAS" in os.environ and not tf.keras.Model.__module__.startswith("tf_keras"):
        return ("TF_USE_LEGACY_KERAS",)
    return ()
