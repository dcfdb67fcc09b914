"""Turns what TFX compiles for Vertex AI into what open-source Kubeflow Pipelines takes. Pure.

`kubeflow.compile_pipeline` calls it with the output of `tfx_compiler`.
"""

from __future__ import annotations

import copy
import json
import math
import posixpath
import re
from collections.abc import Collection, Mapping
from pathlib import PurePosixPath
from typing import Any

import yaml

from tfx_k8s_trainer._errors import ConfigError

METRICS_OUTPUT = "metrics"
RUN_PARAMETER = "kfp_run_id"
IMPORTER_FLAG = "--importer"

_ADAPTER = ["python", "-m", "tfx_k8s_trainer.kubeflow"]
_IMPORTER = [*_ADAPTER, IMPORTER_FLAG]
_DRIVER_SUFFIX = "-driver"  # the server adds a task so named before each step
_LONGEST_ID = 128 - len(_DRIVER_SUFFIX)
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
    if not _is_on_a_claim(root, settings):
        raise ConfigError(
            f"The pipeline root {root} is on no claim, so each step would have one of its own. "
            f'Pass claims={{"{root}": "<name of a ReadWriteMany claim>"}}, or use a gs:// root.'
        )


def adapt(job: Mapping[str, Any], root: str, image: str, settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The documents of the file to upload: the pipeline spec and, if there are pod settings, a platform spec."""
    spec = copy.deepcopy(job["pipelineSpec"])
    for name, default in job["runtimeConfig"].get("parameterValues", {}).items():
        spec["root"]["inputDefinitions"]["parameters"][name].update(defaultValue=default, isOptional=True)

    platform, tasks = {}, spec["root"]["dag"]["tasks"]
    for name, task in tasks.items():
        component = spec["components"][task["componentRef"]["name"]]
        executor = spec["deploymentSpec"]["executors"][component["executorLabel"]]
        if problem := _obstacle(task, component, executor, settings) or _fault_of_id(name, tasks):
            raise ConfigError(f"The step {name} cannot run on open-source Kubeflow Pipelines: {problem}")
        platform[component["executorLabel"]] = copy.deepcopy(settings)
        if "importer" in executor:
            _replace_importer(task, component, executor, image)
        elif _is_tfx_executor(executor):
            _wrap(name, task, component, executor["container"], root)
    return [spec, {"platforms": {"kubernetes": {"deploymentSpec": {"executors": platform}}}}] if settings else [spec]


def as_yaml(documents: list[dict[str, Any]]) -> str:
    """All text is quoted: PyYAML would leave 1e-3, 08 and 0o7 bare, and the server's reader takes those for numbers."""

    class QuotingDumper(yaml.SafeDumper):
        pass

    QuotingDumper.add_representer(str, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, '"'))
    return yaml.dump_all(documents, Dumper=QuotingDumper, width=math.inf)


def _wrap(name: str, task: dict[str, Any], component: dict[str, Any], container: dict[str, Any], root: str) -> None:
    container["command"] = [*_ADAPTER, "--folder", posixpath.join(root, name)]
    if container.pop("lifecycle", None):  # ExampleGen's hook, which the server never runs
        container["command"].append("--find_span")
        _never_cache(task, component)  # without the hook's fingerprint, new data would hit the old cache entry
    if _OUR_EXECUTOR in container["args"]:
        # The run's page draws only artifacts of this type.
        metrics = {"artifactType": {"schemaTitle": "system.Metrics", "schemaVersion": "0.0.1"}}
        component["outputDefinitions"]["artifacts"][METRICS_OUTPUT] = metrics


def _replace_importer(task: dict[str, Any], component: dict[str, Any], executor: dict[str, Any], image: str) -> None:
    """After the server's own importer, the launcher of every later step would download all of the files."""
    importer = executor.pop("importer")
    properties = json.dumps(importer.get("metadata", {}), sort_keys=True)
    executor["container"] = {"image": image, "command": [*_IMPORTER], "args": ["{{$}}", properties]}
    if importer.get("reimport"):
        _never_cache(task, component)


def _never_cache(task: dict[str, Any], component: dict[str, Any]) -> None:
    """A client can turn every step's caching on, so the step also gets an input that is new in each run."""
    task.pop("cachingOptions", None)
    task["inputs"]["parameters"][RUN_PARAMETER] = {"runtimeValue": {"constant": "{{$.pipeline_job_uuid}}"}}
    component["inputDefinitions"]["parameters"][RUN_PARAMETER] = {"parameterType": "STRING"}


def _is_on_a_claim(path: str, settings: Mapping[str, Any]) -> bool:
    folder = PurePosixPath(posixpath.normpath(path))
    return any(folder.is_relative_to(mount.get("mountPath", "")) for mount in settings.get("pvcMount", []))


def _is_tfx_executor(executor: Mapping[str, Any]) -> bool:
    return "--executor_class_path" in executor.get("container", {}).get("args", [])


def _fault_of_id(name: str, names: Collection[str]) -> str | None:
    if not re.fullmatch(r"[a-zA-Z][-a-zA-Z0-9]*", name) or len(name) > _LONGEST_ID:
        words = re.sub(r"[^a-zA-Z0-9]+", "-", name).strip("-")
        better = (words if words[:1].isalpha() else f"step-{words}")[:_LONGEST_ID].rstrip("-")
        return (
            f'Argo takes a name of up to {_LONGEST_ID} letters, digits and "-" that starts with a letter. '
            f'Add .with_id("{better}").'
        )
    if name.endswith(_DRIVER_SUFFIX) and (other := name.removesuffix(_DRIVER_SUFFIX)) in names:
        return f"the server gives that name to the task that prepares {other}. Choose another with .with_id()."
    return None


def _obstacle(
    task: dict[str, Any], component: dict[str, Any], executor: dict[str, Any], settings: Mapping[str, Any]
) -> str | None:
    if "resolver" in executor:
        return "the server has no resolvers. Remove the Resolver, or name the artifact in an Importer."
    if any("taskOutputParameter" in source for source in task.get("inputs", {}).get("parameters", {}).values()):
        return "TFX names the producer of a dynamic parameter in a way the server cannot find. Pass it as an artifact."
    if "importer" in executor:
        uri = executor["importer"]["artifactUri"].get("constant")
        if uri is not None and not uri.startswith("gs://") and not _is_on_a_claim(uri, settings):
            return f"other steps cannot read {uri}. An Importer needs a gs:// URI, or a path on one of the claims."
    elif not _is_tfx_executor(executor) and any(
        component.get(side, {}).get("artifacts") for side in ("inputDefinitions", "outputDefinitions")
    ):
        return "a container component would not find TFX's artifacts. Make it a Python component."
    return None
