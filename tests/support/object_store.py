"""Object stores for tests. The `store` fixture is a GCS emulator in the cluster's own network, with the bucket "ml"."""

import contextlib
import os
import subprocess
import sys

import pytest

from tests.support.waiting import wait_for

PORT = 20000 + os.getpid() % 10000  # test processes share the cluster


@pytest.fixture
def store(cluster):
    """The variables that lead gcsfs to the server."""
    command = ["start", f"--host={cluster.host_address}", f"--port={PORT}", "--in-memory", "--default-bucket=ml", "-q"]
    server = cluster.popen([sys.executable, "-m", "gcp_storage_emulator", *command])
    probe = f"import socket; socket.create_connection(({cluster.host_address!r}, {PORT}))"
    try:
        wait_for(
            lambda: cluster.popen([sys.executable, "-c", probe], stderr=subprocess.DEVNULL).wait() == 0, "the store"
        )
        yield {
            "STORAGE_EMULATOR_HOST": f"http://{cluster.host_address}:{PORT}",
            "FSSPEC_GS": '{"token": "anon"}',
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # or gcsfs asks Google what kind of bucket it is
        }
    finally:
        server.kill()
        server.wait()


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
