"""Translates a step's input and output, as JSON, between KFP's launcher and TFX's entry point. Pure.

TFX's files stay under TFX's pipeline root, where workers can reach them. KFP keeps the URI that it chose, with nothing
stored at it, and the artifact's metadata says where the files are. The launcher thus never copies them through a pod's
scratch disk, and never trips over the empty objects with which TensorFlow marks folders.
"""

from __future__ import annotations

import copy
import hashlib
import posixpath
from typing import Any

from tfx_k8s_trainer._kubeflow.open_source import METRICS_OUTPUT, RUN_PARAMETER

LOCATION = "tfx_uri"
_METRIC_PREFIX = "metric."


def input_for_tfx(from_kfp: dict[str, Any], inputs_spec: dict[str, Any], step_folder: str) -> dict[str, Any]:
    """The ExecutorInput that Vertex AI would have given this step."""
    message = copy.deepcopy(from_kfp)
    message.get("inputs", {}).get("parameterValues", {}).pop(RUN_PARAMETER, None)  # it is only for KFP's cache
    for key, listed in message.get("inputs", {}).get("artifacts", {}).items():
        for artifact in listed.get("artifacts", []):
            artifact["type"] = inputs_spec["artifacts"][key]["artifactType"]  # KFP's driver leaves it blank
            metadata = artifact.get("metadata", {})
            artifact["uri"] = metadata.pop(LOCATION, artifact["uri"])
            artifact["metadata"] = {name: _unwrapped(value) for name, value in metadata.items()}

    outputs = message["outputs"]
    outputs["artifacts"] = {
        key: listed
        for key, listed in outputs.get("artifacts", {}).items()
        if "instanceSchema" in listed["artifacts"][0]["type"]  # the others are KFP's own: its log, our metrics
    }
    # KFP's locations are new for each execution and the same for each retry of it, so ours are too.
    places = sorted(listed["artifacts"][0]["uri"] for listed in outputs["artifacts"].values())
    digest = hashlib.sha256("\n".join(places or [outputs["outputFile"]]).encode()).hexdigest()[:16]
    execution = f"{posixpath.basename(step_folder)}_{digest}"  # as on Vertex AI; the workers are named after it
    for key, listed in outputs["artifacts"].items():
        listed["artifacts"][0]["uri"] = posixpath.join(step_folder, execution, key)
    outputs["outputFile"] = posixpath.join(step_folder, execution, "executor_output.json")
    return message


def output_for_kfp(from_tfx: dict[str, Any], kfp_input: dict[str, Any]) -> dict[str, Any]:
    """The ExecutorOutput to give the launcher. It names no URI, so KFP keeps its own."""
    artifacts = {}
    for key, listed in from_tfx.get("artifacts", {}).items():
        (artifact,) = listed["artifacts"]
        metadata = {name: value for name, value in artifact.get("metadata", {}).items() if value is not None}
        artifacts[key] = {**metadata, LOCATION: artifact["uri"]}
    if METRICS_OUTPUT in kfp_input["outputs"].get("artifacts", {}) and METRICS_OUTPUT not in artifacts:
        artifacts[METRICS_OUTPUT] = {
            name.removeprefix(_METRIC_PREFIX): value
            for name, value in artifacts["model"].items()
            if name.startswith(_METRIC_PREFIX) or name in ("num_workers", "attempts")
        }
    return {**from_tfx, "artifacts": {key: {"artifacts": [{"metadata": data}]} for key, data in artifacts.items()}}


def _unwrapped(value: object) -> object:
    """KFP stores a list as {"list": ...} and a dict as {"struct": ...}, and hands them back so."""
    if isinstance(value, dict) and value.keys() in ({"list"}, {"struct"}):
        return next(iter(value.values()))
    return value
