"""A cluster that the developer names through TEST_CLUSTER_* variables, such as one made with kind."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from dev.cluster.client import Cluster, KubectlError


def is_named():
    return bool(os.environ.get("TEST_CLUSTER_KUBECONFIG") or os.environ.get("TEST_CLUSTER_CONTEXT"))


def remember_kubeconfig():
    """A context that is named alone is in the developer's own kubeconfig, which the tests are about to hide."""
    if is_named() and not os.environ.get("TEST_CLUSTER_KUBECONFIG"):
        os.environ["TEST_CLUSTER_KUBECONFIG"] = os.environ.get("KUBECONFIG") or str(Path.home() / ".kube/config")


def _setting(variable, convert=str):
    def read(_):
        return convert(os.environ.get(variable) or pytest.skip(f"set {variable} for the named cluster"))

    return property(read)


def _lacking(ability):
    return property(lambda _: pytest.skip(f"only the project's own test cluster can {ability}"))


class NamedCluster(Cluster):
    """Asking for something that it lacks skips the test."""

    image = _setting("TEST_CLUSTER_IMAGE")
    lean_image = _setting("TEST_CLUSTER_LEAN_IMAGE")
    pipeline_image = _setting("TEST_CLUSTER_PIPELINE_IMAGE")
    shared = _setting("TEST_CLUSTER_SHARED", Path)
    power_off = power_on = _lacking("switch a node off")
    stop_api = wait_for_api = _lacking("stop its API server")
    popen = host_address = keeper_pid = init_pid = _lacking("run a server beside its pods")

    def __init__(self, private_folder):
        kubectl = shutil.which("kubectl") or pytest.skip("a named cluster needs kubectl on PATH")
        context = os.environ.get("TEST_CLUSTER_CONTEXT", "")
        view = subprocess.run(
            [kubectl, "config", "view", "--minify", "--flatten", "--output=json", f"--context={context}"],
            env={**os.environ, "KUBECONFIG": os.environ["TEST_CLUSTER_KUBECONFIG"]},
            capture_output=True,
            text=True,
            check=False,
        )
        if view.returncode:
            raise KubectlError(f"TEST_CLUSTER_KUBECONFIG and TEST_CLUSTER_CONTEXT name no cluster: {view.stderr}")
        super().__init__(private_folder / "kubeconfig", Path(kubectl))
        self.kubeconfig.write_text(view.stdout)
