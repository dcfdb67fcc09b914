"""Turns what TFX compiles for Vertex AI into what open-source Kubeflow Pipelines takes. Pure."""

from __future__ import annotations

import copy
import json
import posixpath
import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from tfx_k8s_trainer._errors import ConfigError

METRICS_OUTPUT = "metrics"
_ADAPTER = ["python", "-m", "tfx_k8s_trainer._kubeflow.step"]
_OUR_EXECUTOR = "tfx_k8s_trainer.executor.GenericExecutor"


def pod_settings(claims: Mapping[str, str], kubernetes: Mapping[str, Any]) -> dict[str, Any]:
    """The KubernetesExecutorConfig of every step."""
    try:
        settings: dict[str, Any] = json.loads(json.dumps(dict(kubernetes)))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"kubernetes must be a dict of plain JSON values: {error}") from None
    for path, claim in claims.items():
        if not str(path).startswith("/") or not isinstance(claim, str) or not claim:
            raise ConfigError(f'claims maps a mount path to a name, as {{"/mnt/ml": "ml"}}. Got {path!r}: {claim!r}.')
        # Older servers read `constant`, and newer ones prefer `pvcNameParameter` but still fall back on it.
        settings.setdefault("pvcMount", []).append({"constant": claim, "mountPath": str(path)})
    return settings


def check_root(root: object, settings: Mapping[str, Any]) -> None:
    """Raises unless every step and worker will see the same files at this root."""
    if isinstance(root, str) and root.startswith("gs://"):
        return
    if not isinstance(root, str) or not root.startswith("/"):
        raise ConfigError(
            f"TFX's steps cannot share the pipeline root {root!r}. Use a gs:// URI, or an absolute path on a "
            "ReadWriteMany claim. Kubeflow's own root, on MinIO or S3, can stay as it is."
        )
    folder = PurePosixPath(posixpath.normpath(root))
    if not any(folder.is_relative_to(mount.get("mountPath", "")) for mount in settings.get("pvcMount", [])):
        raise ConfigError(
            f"The pipeline root {root} is on no claim, so each step would have one of its own. "
            f'Pass claims={{"{root}": "<name of a ReadWriteMany claim>"}}, or use a gs:// root.'
        )


def adapt(job: Mapping[str, Any], root: str, settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The documents of the file to upload: the pipeline spec and, if there are pod settings, a platform spec."""
    spec = copy.deepcopy(job["pipelineSpec"])
    for name, default in job["runtimeConfig"].get("parameterValues", {}).items():
        spec["root"]["inputDefinitions"]["parameters"][name].update(defaultValue=default, isOptional=True)

    platform = {}
    for name, task in spec["root"]["dag"]["tasks"].items():
        component = spec["components"][task["componentRef"]["name"]]
        executor = spec["deploymentSpec"]["executors"][component["executorLabel"]]
        if problem := _obstacle(name, task, component, executor):
            raise ConfigError(f"The step {name} cannot run on open-source Kubeflow Pipelines: {problem}")
        if "container" in executor:
            platform[component["executorLabel"]] = copy.deepcopy(settings)
        if _is_tfx_executor(executor):
            _wrap(name, task, component, executor["container"], root)
    return [spec, {"platforms": {"kubernetes": {"deploymentSpec": {"executors": platform}}}}] if settings else [spec]


def _wrap(name: str, task: dict[str, Any], component: dict[str, Any], container: dict[str, Any], root: str) -> None:
    container["command"] = [*_ADAPTER, "--folder", posixpath.join(root, name)]
    if container.pop("lifecycle", None):  # ExampleGen's hook, which the server never runs
        container["command"].append("--find_span")
        task.pop("cachingOptions", None)  # without the hook's fingerprint, new data would hit the old cache entry
    if _OUR_EXECUTOR in container["args"]:
        # The run's page draws only artifacts of this type.
        metrics = {"artifactType": {"schemaTitle": "system.Metrics", "schemaVersion": "0.0.1"}}
        component["outputDefinitions"]["artifacts"][METRICS_OUTPUT] = metrics


def _is_tfx_executor(executor: Mapping[str, Any]) -> bool:
    return "--executor_class_path" in executor.get("container", {}).get("args", [])


def _obstacle(name: str, task: dict[str, Any], component: dict[str, Any], executor: dict[str, Any]) -> str | None:
    if "resolver" in executor:
        return "the server has no resolvers. Remove the Resolver, or import the artifact from a gs:// URI."
    if not re.fullmatch(r"[a-zA-Z0-9][-a-zA-Z0-9]*", name):
        better = re.sub(r"[^a-zA-Z0-9]+", "-", name).strip("-")
        return f'Argo takes only letters, digits and "-" in a name. Add .with_id("{better}").'
    if any("taskOutputParameter" in source for source in task.get("inputs", {}).get("parameters", {}).values()):
        return "TFX names the producer of a dynamic parameter in a way the server cannot find. Pass it as an artifact."
    if "importer" in executor:
        uri = executor["importer"]["artifactUri"].get("constant")
        if uri is not None and not uri.startswith("gs://"):
            return f"an Importer needs a gs:// URI there, not {uri}. For a schema, use ImportSchemaGen."
    elif not _is_tfx_executor(executor) and any(
        component.get(side, {}).get("artifacts") for side in ("inputDefinitions", "outputDefinitions")
    ):
        return "a container component would not find TFX's artifacts. Make it a Python component."
    return None
