"""Builds training arguments from the command line's options, and a stand-in plan for `doctor` and `render`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

import yaml

from tfx_k8s_trainer import _storage
from tfx_k8s_trainer._backends.plan import Plan
from tfx_k8s_trainer._config import pods, site
from tfx_k8s_trainer._config.args import TrainingArgs, parse
from tfx_k8s_trainer._config.resolve import resolve
from tfx_k8s_trainer._errors import ConfigError
from tfx_k8s_trainer._protocol.job_spec import Task

NAME = "trainer-xxxxxxxx"
_UNKNOWN_ROOT = "/PIPELINE_ROOT"
_BELOW_ROOT = f"/Trainer/runs/{NAME}"
_ONLY_FOR_TRAINING = ("min_workers", "num_ps", "checkpoint_dir", "resume_from", "max_restarts", "stall_timeout")


def arguments(namespace: str | None, files: Iterable[str], settings: Iterable[str]) -> TrainingArgs:
    layers = [site.read_site_file(), *map(site.read_file, files), parse_settings(settings)]
    return resolve(*layers, parse({"namespace": namespace} if namespace else {}))


def short_lived(args: TrainingArgs, seconds: float, **changes: Any) -> TrainingArgs:
    """The arguments of a `doctor` run, which never restarts, and ends soon if `doctor` is killed."""
    given = {name: value for name, value in args.given().items() if name not in _ONLY_FOR_TRAINING} | changes
    no_grace = {"spec": {"terminationGracePeriodSeconds": 1}}
    given["pod_template"] = pods.merge(given.get("pod_template", {}), no_grace, keep_nulls=True)
    limits = {"startup_timeout": seconds, "timeout": seconds + 1, "orphan_timeout": 5, "max_preemptions": 0}
    return parse(given | limits)


def plan(args: TrainingArgs, pipeline_root: str | None) -> Plan:
    if args.backend == "local":
        raise ConfigError("backend is local, which uses no cluster. Add --set backend=kubernetes.")
    return Plan(NAME, args, Task("trainer"), absolute(pipeline_root or _UNKNOWN_ROOT).rstrip("/") + _BELOW_ROOT)


def root_of(drafted: Plan) -> str | None:
    root = drafted.run_dir.removesuffix(_BELOW_ROOT) or "/"
    return None if root == _UNKNOWN_ROOT else root


def absolute(typed_path: str) -> str:
    return _storage.absolute(os.path.expanduser(typed_path))


def parse_settings(settings: Iterable[str]) -> TrainingArgs:
    """A value is text, unless it is null or starts with { or [. `env.NAME=text` sets one entry of a mapping."""
    given: dict[str, Any] = {}
    for setting in settings:
        path, equals, text = setting.partition("=")
        if not equals:
            raise ConfigError("--set takes NAME=VALUE, as in --set num_workers=4.")
        name, dot, key = path.strip().partition(".")
        name = name.lower().replace("-", "_")
        value = text if dot and name == "env" else _value(name, text.strip())
        if dot:
            entries = given.get(name)
            value = {**(entries if isinstance(entries, dict) else {}), key: value}
        given[name] = value
    return parse(given)


def _value(name: str, text: str) -> Any:
    if text != "null" and not text.startswith(("{", "[")):
        return text
    try:
        return yaml.load(text, yaml.BaseLoader if name == "env" else yaml.SafeLoader)  # a variable's 1.10 is text
    except (yaml.YAMLError, RecursionError):  # its own text quotes the value, which may hold a secret
        raise ConfigError(f"The value of --set {name} is not valid YAML or JSON. Quote it for the shell.") from None
