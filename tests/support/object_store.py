"""The `store` fixture: a GCS emulator in the cluster's own network, with the bucket "ml"."""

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
