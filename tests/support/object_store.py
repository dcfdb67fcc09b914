"""Fixtures for real storage, as a pytest plug-in. `dev/stores` has the parts."""

import os

import pytest

from dev.stores import buckets, programs
from dev.stores.sandbox import Sandbox

PORT = 20000 + 2 * (os.getpid() % 5000)  # test processes share the cluster, and an emulator takes two ports


@pytest.fixture(scope="session")
def stores_available():
    if reason := programs.why_unavailable():
        if os.environ.get("CI") == "true":
            pytest.fail(f"With CI=true, tests on real storage must run, but {reason}.")
        pytest.skip(reason)


@pytest.fixture
def sandbox(stores_available):
    with Sandbox.temporary() as fresh:
        yield fresh


@pytest.fixture
def cluster_sandbox(stores_available, cluster):
    """A sandbox in the cluster's network. Its processes reach the API server, and pods reach them."""
    with Sandbox.temporary(network_of=cluster.keeper_pid) as fresh:
        fresh.env["KUBECONFIG"] = str(cluster.state.node_kubeconfig)
        yield fresh


@pytest.fixture
def store(cluster, cluster_sandbox):
    """The variables that lead gcsfs to a GCS emulator in the cluster's network, with the bucket "ml"."""
    gcs = buckets.Gcs(cluster_sandbox, cluster.host_address, PORT)
    return {"STORAGE_EMULATOR_HOST": gcs.plain_address}
