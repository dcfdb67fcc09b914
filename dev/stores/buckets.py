"""Starts object stores in a sandbox. Each has a bucket at `root`, and sets the variables that lead clients to it."""

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import urllib3

from dev.cluster.waiting import wait_for
from dev.stores import programs
from dev.stores.sandbox import Sandbox

BUCKET = "ml"
_S3_BUCKET = "ml-runs"  # MinIO refuses a name of two letters.
_LOOPBACK = "127.0.0.1"


class Request(NamedTuple):
    time: float
    method: str
    path: str
    bytes_served: int


class Gcs:
    """The GCS emulator. gcsfs keeps its default settings, and reaches it over TLS as it would reach Google."""

    root = f"gs://{BUCKET}"

    def __init__(self, sandbox: Sandbox, host: str = _LOOPBACK, port: int = 4442) -> None:
        self._sandbox = sandbox
        self._folder = sandbox.folder / "gcs"
        self._folder.mkdir()
        (self._folder / "requests.jsonl").touch()
        self.certificate = self._folder / "certificate.pem"
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc", "-keyout", f"{self._folder}/key.pem"]
        names = ["-subj", "/CN=gcs-emulator", "-addext", f"subjectAltName=IP:{host}"]
        command = ["openssl", "req", "-x509", *key, *names, "-out", str(self.certificate)]
        subprocess.run(command, capture_output=True, check=True)
        _serve(sandbox, [sys.executable, "-m", "dev.stores.gcs_emulator", host, str(port), self._folder], port)
        self.plain_address = f"http://{host}:{port}"
        self.env = {
            "STORAGE_EMULATOR_HOST": f"https://{host}:{port + 1}",
            "SSL_CERT_FILE": str(self.certificate),
            "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": str(self.certificate),
        }
        sandbox.env.update(self.env)

    def put(self, name: str, content: bytes) -> None:
        address = f"{self.plain_address}/upload/storage/v1/b/{BUCKET}/o?uploadType=media&name={quote(name)}"
        self._sandbox.call(_post, address, content)

    def requests(self) -> list[Request]:
        """All that it has served, in order."""
        whole_lines = (self._folder / "requests.jsonl").read_text().split("\n")[:-1]
        return [Request(*json.loads(line)) for line in whole_lines]


class S3:
    """MinIO."""

    root = f"s3://{_S3_BUCKET}"

    def __init__(self, sandbox: Sandbox, host: str = _LOOPBACK, port: int = 9000) -> None:
        data = sandbox.folder / "s3"
        data.mkdir()
        sandbox.run("mount", "-t", "tmpfs", "tmpfs", data)  # MinIO refuses writes to a disk that is nearly full.
        sandbox.run("mkdir", data / _S3_BUCKET)
        self.env = {
            "AWS_ENDPOINT_URL": f"http://{host}:{port}",
            "AWS_ACCESS_KEY_ID": "testing-id",
            "AWS_SECRET_ACCESS_KEY": "testing-key",
        }
        settings = {
            "HOME": str(data.parent),
            "MINIO_ROOT_USER": self.env["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": self.env["AWS_SECRET_ACCESS_KEY"],
            # By default it looks for updates, and serves a console on every interface.
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }
        _serve(sandbox, [programs.MINIO, "server", "--quiet", f"--address={host}:{port}", data], port, settings)
        sandbox.call(_wait_until_healthy, self.env["AWS_ENDPOINT_URL"])
        sandbox.env.update(self.env)


def _serve(sandbox: Sandbox, argv: Sequence[str | Path], port: int, env: Mapping[str, str] | None = None) -> None:
    server = sandbox.popen(argv, env)
    sandbox.server_pids.add(server.pid)
    wait_for(lambda: sandbox.listens(port) or server.poll() is not None, f"a store to listen on port {port}", 120)
    if server.returncode is not None:
        raise subprocess.CalledProcessError(server.returncode, argv)


def _post(address: str, content: bytes) -> None:
    if (status := urllib3.request("POST", address, body=content).status) != 200:
        raise OSError(f"{address} answered {status}.")


def _wait_until_healthy(address: str) -> None:
    wait_for(lambda: urllib3.request("GET", f"{address}/minio/health/cluster").status == 200, "MinIO to be ready")
