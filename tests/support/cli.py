"""Runs the command line, and makes an account that holds the first release's Role and nothing else."""

import json
import subprocess
import sys
from pathlib import Path

import yaml
from click.testing import CliRunner

from tfx_k8s_trainer._cli import main

ROLE = yaml.safe_load((Path(__file__).parents[1] / "released" / "role.yaml").read_text())
# The test cluster enforces permissions on owner references. With this rule it treats the Role as other clusters do.
MAY_OWN_JOBS = {"apiGroups": ["batch"], "resources": ["jobs"], "verbs": ["delete"]}


def invoke(*words, status=0):
    """In this process, which saves the imports."""
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def data(*words, status=0):
    return json.loads(invoke(*words, "-o", "json", status=status).stdout)


def error(*words):
    result = invoke(*words, status=1)
    assert "Unexpected" not in result.stderr
    return result.stderr


def spawn(*words, **streams):
    return subprocess.Popen([sys.executable, "-m", "tfx_k8s_trainer", *map(str, words)], text=True, **streams)


def settings(args):
    pairs = (f"{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in args.items())
    return [word for pair in pairs for word in ("--set", pair)]


def hold_only_the_role(namespace, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(namespace.service_account("runner", ROLE["rules"])))
