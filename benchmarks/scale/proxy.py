"""Counts the requests that pass between a client and the test cluster's API server."""

import contextlib
import http.server
import json
import ssl
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import urllib3

from benchmarks.harness.api import Api
from dev.cluster.layout import State


class Request(NamedTuple):
    time: float
    method: str
    path: str


class Server(http.server.ThreadingHTTPServer):
    """HTTPS with the API server's certificate, for holders of the cluster's client certificate."""

    request_queue_size = 128

    def __init__(self, state: State, host: str, handler: type["StreamingHandler"]) -> None:
        super().__init__((host, 0), handler)
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=state.keys / "ca.crt")
        tls.load_cert_chain(state.keys / "api.crt", state.keys / "api.key")
        tls.verify_mode = ssl.CERT_REQUIRED
        self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def server_bind(self) -> None:
        self.socket.bind(self.server_address)  # the base class would also look its own name up
        self.server_port = self.socket.getsockname()[1]


class StreamingHandler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with contextlib.suppress(OSError, urllib3.exceptions.HTTPError):  # a client ends a stream by hanging up
            super().handle()

    def reply(self, status: int, chunks: Iterator[bytes]) -> None:
        self.send_response(status)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for chunk in chunks:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_: object) -> None:
        pass


@contextlib.contextmanager
def counting(state: State, kubeconfig: Path) -> Iterator[list[Request]]:
    """Points `kubeconfig` at a proxy meanwhile. The list grows as requests arrive."""
    requests: list[Request] = []
    upstream = Api(state).pool

    class Handler(StreamingHandler):
        def forward(self) -> None:
            requests.append(Request(time.time(), self.command, self.path))
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            response = upstream.urlopen(self.command, self.path, body, dict(self.headers), preload_content=False)
            self.reply(response.status, response.stream())

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = forward  # noqa: N815

    original = kubeconfig.read_text()
    with Server(state, "127.0.0.1", Handler) as server:
        config = json.loads(original)
        config["clusters"][0]["cluster"]["server"] = f"https://127.0.0.1:{server.server_port}"
        kubeconfig.write_text(json.dumps(config))
        try:
            yield requests
        finally:
            kubeconfig.write_text(original)
            server.shutdown()
