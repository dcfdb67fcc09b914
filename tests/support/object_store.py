"""Fixtures for real storage, as a pytest plug-in. `dev/stores` has the parts."""

import contextlib
import os
import subprocess
import sys

import pytest

from dev.stores import buckets, programs
from dev.stores.sandbox import Sandbox
from tests.support.waiting import wait_for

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


@contextlib.contextmanager
def s3(host, port, popen=subprocess.Popen):
    """An S3 server with the bucket "ml-runs". Yields the variables that lead s3fs to it."""
    address, quiet = f"http://{host}:{port}", {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    server = popen([sys.executable, "-m", "moto.server", "--host", host, "--port", str(port)], **quiet)
    connect = f"import http.client; server = http.client.HTTPConnection({host!r}, {port})"
    make_bucket = f"{connect}; server.request('PUT', '/ml-runs'); server.getresponse()"
    try:
        wait_for(lambda: popen([sys.executable, "-c", make_bucket], **quiet).wait() == 0, "the S3 server", 120)
        yield {"AWS_ENDPOINT_URL": address, "AWS_ACCESS_KEY_ID": "testing-id", "AWS_SECRET_ACCESS_KEY": "testing-key"}
    finally:
        server.kill()
        server.wait()
