"""Choosing the test cluster's version. It is read on import, so each case is a process."""

import subprocess
import sys

import pytest

from dev.environment.tools import CHECKOUT

SHOW = "from dev.cluster import programs; print(programs.PREFIX.name, programs.PATH)"


def chosen(**variables):
    done = subprocess.run(
        [sys.executable, "-c", SHOW], cwd=CHECKOUT, env=variables, capture_output=True, text=True, check=False
    )
    return done.stderr or done.stdout


def test_a_version_has_its_own_folder_which_the_clusters_processes_find_by_path_alone():
    folder, path = chosen(TEST_CLUSTER_VERSION="1.30.3").split()
    assert folder == chosen(PATH=path).split()[0] == "kubernetes-1.30.3"
    assert chosen().split()[0] != folder


@pytest.mark.parametrize("version", ["1.28", "latest"])
def test_an_unusable_version_is_refused(version):
    assert "Name Kubernetes 1.29 or newer" in chosen(TEST_CLUSTER_VERSION=version)
