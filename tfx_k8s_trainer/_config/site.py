"""Reads training arguments from YAML: the site file that TFX_K8S_TRAINER_CONFIG names, or a `--file`.

Components, `run()` and the command line call it.
"""

from __future__ import annotations

import os
import re
from typing import Any

import yaml

from tfx_k8s_trainer._config.args import TrainingArgs, parse
from tfx_k8s_trainer._errors import ConfigError

VARIABLE = "TFX_K8S_TRAINER_CONFIG"
_MAX_BYTES = 1 << 20
_MAX_NODES = 100_000


def read_site_file() -> TrainingArgs:
    path = os.environ.get(VARIABLE, "").strip()
    if not path:
        return TrainingArgs()
    try:
        return read_file(path)
    except ConfigError as error:
        raise ConfigError(f"{error}\n({VARIABLE} names this file.)") from None


def read_file(path: str) -> TrainingArgs:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise ConfigError("it is larger than 1 MiB, so it cannot be a file of training arguments.")
        loaded = _load(content)
        return parse({} if loaded is None else loaded)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a secret
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = re.split("['\"]", error.problem or "")[0].removesuffix(", but found ").strip(" ,:")
        cure = "Indent with spaces, and put quotes around values that start with a sign."
        raise ConfigError(f"{path}{line}: not valid YAML: {problem}. {cure}") from None
    except (yaml.YAMLError, RecursionError):
        raise ConfigError(f"{path} is not YAML text. Save it as UTF-8.") from None
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _load(content: bytes) -> Any:
    loader = yaml.SafeLoader(content)  # from bytes it finds the encoding and drops a BOM
    root = loader.get_single_node()
    if root is None:
        return None
    _check_nodes(root)
    if isinstance(root, yaml.MappingNode):
        for key, node in root.value:
            if str(key.value).lower() == "env" and isinstance(node, yaml.MappingNode):
                _keep_as_text(node)
    return loader.construct_document(root)


def _keep_as_text(variables: yaml.MappingNode) -> None:
    """YAML would turn 1.10 into 1.1, 007 into 7 and off into False."""
    for key, node in variables.value:
        for scalar in (key, node):
            if isinstance(scalar, yaml.ScalarNode) and scalar.value != "<<":
                is_mark = not scalar.value and not scalar.style and scalar.end_mark.index > scalar.start_mark.index
                if is_mark or not scalar.tag.startswith("tag:yaml.org,2002:"):
                    line = scalar.start_mark.line + 1
                    raise ConfigError(f"line {line} has a value that starts with ! or &. Put quotes around it.")
                scalar.tag = "tag:yaml.org,2002:str"


def _check_nodes(root: yaml.Node) -> None:
    pending = [root]
    for _ in range(_MAX_NODES):
        if not pending:
            return
        node = pending.pop()
        if isinstance(node, yaml.SequenceNode):
            pending += node.value
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, child in node.value:
                if str(key.value) in seen:
                    raise ConfigError(f"line {key.start_mark.line + 1} sets {key.value!r} a second time. Keep one.")
                seen.add(str(key.value))
                pending.append(child)
    raise ConfigError(f"its aliases expand to more than {_MAX_NODES:,} values. Remove some.")
