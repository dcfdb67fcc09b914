"""python -m dev.stores.gcs_emulator HOST PORT FOLDER: `gcp-storage-emulator`, with what it lacks of Cloud Storage.

It honours preconditions, moves objects, and logs each request to FOLDER/requests.jsonl. It serves HTTP on PORT. On the
next port it serves HTTPS and gRPC together, as Google does, with the certificate in FOLDER. Only then does gcsfs use
`grpc.aio`.
"""

import base64
import contextlib
import hashlib
import http.server
import io
import json
import logging
import re
import select
import socket
import ssl
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import grpc
from gcp_storage_emulator import server, storage
from gcp_storage_emulator.handlers import buckets

from dev.stores.buckets import BUCKET

_OBJECT_PATH = re.compile(r"(?:/download)?/storage/v1/b/(?P<bucket>[^/]+)/o/(?P<name>[^/]+)(?P<action>/.+)?")
_MOVE = "/moveTo/o/"
_CONTROL_SERVICE = "google.storage.control.v2.StorageControl"


class RefusalError(Exception):
    def __init__(self, status: HTTPStatus) -> None:
        self.status = status


class Objects(storage.Storage):  # type: ignore[misc]
    """Serves one request at a time, so that a check and the write that follows it are one step."""

    def __init__(self) -> None:
        super().__init__(use_memory_fs=True)
        self.lock = threading.Lock()
        self.query: dict[str, str] = {}  # of the request that holds the lock

    def check(self, bucket: str, name: str, role: str = "") -> None:
        """`role` is "Source" for the object that is copied. A missing object has generation 0."""
        stored = self.objects.get(bucket, {}).get(name, {})
        for field in ("Generation", "Metageneration"):
            actual = stored.get(field.lower(), "0")
            if self.query.get(f"if{role}{field}Match", actual) != actual:
                raise RefusalError(HTTPStatus.PRECONDITION_FAILED)

    def check_existing(self, bucket: str, name: str, role: str) -> None:
        stored = self.objects.get(bucket, {}).get(name)
        generation = self.query.get("sourceGeneration" if role else "generation", "0")  # 0 is the latest
        if stored is None or generation not in ("0", stored["generation"]):  # Old generations are not kept.
            raise RefusalError(HTTPStatus.NOT_FOUND)
        self.check(bucket, name, role)

    def create_file(self, bucket: str, name: str, content: bytes, described: Any, upload: str | None = None) -> None:
        self.check(bucket, name)
        described["size"] = str(len(content))  # The emulator gives a number for a composed object.
        super().create_file(bucket, name, content, described, upload)

    def move(self, bucket: str, source: str, target: str) -> dict[str, Any]:
        renamed = {"name": target, "generation": str(time.time_ns()), "metageneration": "1"}
        described = {**self.get_file_obj(bucket, source), **renamed}
        self.create_file(bucket, target, self.get_file(bucket, source), described)
        self.delete_file(bucket, source)
        return described

    def get_file_list(self, bucket: str, *arguments: Any, **named: Any) -> tuple[list[Any], list[str]]:
        files, prefixes = super().get_file_list(bucket, *arguments, **named)
        if self.query.get("includeTrailingDelimiter") == "true":
            files += [self.objects[bucket][prefix] for prefix in prefixes if prefix in self.objects[bucket]]
        return sorted(files, key=lambda file: file["name"]), prefixes

    def _object_path(self, bucket: str, name: str) -> str:
        return f"{bucket}/{hashlib.sha256(name.encode()).hexdigest()}"  # Or "a" and "a/" would share their content.

    def _write_config_to_file(self) -> None:
        """The emulator would write out every object's description after each change."""


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: "Server"

    def answer(self) -> None:
        # Both directions are buffered, so that a stopped client cannot hold the lock.
        connection = (self.rfile, self.wfile)
        body = self._read_body()
        del self.headers["Content-Length"]
        self.headers["Content-Length"] = str(len(body))
        self.rfile = io.BytesIO(body)
        self.wfile = response = io.BytesIO()
        self.storage = self.server.objects  # where the emulator's router looks for it
        with self.storage.lock:
            try:
                self._route()
            except RefusalError as refusal:
                status = refusal.status
                self._send(status, {"error": {"code": status.value, "message": status.phrase}})
            self.server.log(self.command, self.path, len(response.getvalue()))
        self.rfile, self.wfile = connection
        self.wfile.write(response.getvalue())

    do_DELETE = do_GET = do_PATCH = do_POST = do_PUT = answer  # noqa: N815 - http.server names them

    def log_message(self, *_: Any) -> None:
        pass

    def _route(self) -> None:
        address = urlsplit(self.path)
        self.storage.query = dict(parse_qsl(address.query))
        named = _OBJECT_PATH.fullmatch(address.path)
        if named and named["action"] != "/compose":
            self.storage.check_existing(named["bucket"], unquote(named["name"]), "Source" if named["action"] else "")
        if named and (named["action"] or "").startswith(_MOVE):
            target = unquote(named["action"].removeprefix(_MOVE))
            self._send(HTTPStatus.OK, self.storage.move(named["bucket"], unquote(named["name"]), target))
        else:
            server.Router(self).handle(self.command)

    def _send(self, status: HTTPStatus, document: object) -> None:
        body = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def send_header(self, keyword: str, value: str) -> None:
        if keyword == "Location" and isinstance(self.connection, ssl.SSLSocket):
            value = value.replace("http://", "https://", 1)
        super().send_header(keyword, value)

    def _read_body(self) -> bytes:
        if self.headers.get("Transfer-Encoding") == "chunked":
            del self.headers["Transfer-Encoding"]
            body = b""
            while size := int(self.rfile.readline(), 16):
                body += self.rfile.read(size)
                self.rfile.readline()
            self.rfile.readline()
        else:
            length = int(self.headers.get("Content-Length", 0))
            body = self.rfile.read(length)
            if len(body) < length:
                raise ConnectionResetError("The client left in the middle of its request.")
        if self.headers.get_content_type() == "multipart/related":
            return _with_content_in_base64(body, str(self.headers.get_boundary()).encode())
        return body


def _with_content_in_base64(body: bytes, boundary: bytes) -> bytes:
    """The emulator reads an upload as mail, which drops a last carriage return from the content."""
    newline = b"\r\n" if body.startswith(b"--" + boundary + b"\r\n") else b"\n"
    delimiter = newline + b"--" + boundary
    description, _, rest = body.partition(delimiter)
    headers, _, content = rest.rpartition(delimiter)[0].partition(newline * 2)
    lines = [headers, b"Content-Transfer-Encoding: base64", b"", base64.b64encode(content)]
    return description + delimiter + newline.join(lines) + delimiter + b"--"


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, address: tuple[str, int], objects: Objects, folder: Path) -> None:
        super().__init__(address, Handler)
        self.objects = objects
        self._log_file = folder / "requests.jsonl"

    def server_bind(self) -> None:
        self.socket.bind(self.server_address)  # The base class would also look up the host's name.

    def log(self, method: str, path: str, bytes_served: int) -> None:
        with self._log_file.open("a") as file:
            file.write(json.dumps([time.time(), method, path, bytes_served]) + "\n")

    def handle_error(self, *arguments: Any) -> None:
        if not isinstance(sys.exc_info()[1], (ConnectionError, ssl.SSLError)):  # Tests kill clients.
            super().handle_error(*arguments)


class SecureServer(Server):
    """Hands connections that speak HTTP/2 to a gRPC server, which says that every bucket is a plain one."""

    def __init__(self, address: tuple[str, int], objects: Objects, folder: Path) -> None:
        super().__init__(address, objects, folder)
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.load_cert_chain(folder / "certificate.pem", folder / "key.pem")
        self._tls.set_alpn_protocols(["http/1.1", "h2"])
        methods = {"GetStorageLayout": grpc.unary_unary_rpc_method_handler(self._storage_layout)}
        service = grpc.method_handlers_generic_handler(_CONTROL_SERVICE, methods)
        self._control = grpc.server(ThreadPoolExecutor(2), [service])
        self._control_port = self._control.add_insecure_port("127.0.0.1:0")
        self._control.start()

    def finish_request(self, request: Any, client_address: Any) -> None:
        with self._tls.wrap_socket(request, server_side=True) as client:
            if client.selected_alpn_protocol() == "h2":
                self._relay(client)
            else:
                super().finish_request(client, client_address)

    def _storage_layout(self, _request: bytes, _context: object) -> bytes:
        self.log("GRPC", "GetStorageLayout", 0)
        return b""

    def _relay(self, client: ssl.SSLSocket) -> None:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self._control_port)) as control:
            while True:
                for source in select.select([client, control], [], [])[0]:
                    if not (data := source.recv(1 << 16)):
                        return
                    (control if source is client else client).sendall(data)


def main(host: str, port: int, folder: Path) -> None:
    logging.disable()  # The emulator logs each missing object as an error.
    objects = Objects()
    buckets.create_bucket(BUCKET, objects)
    objects.buckets[BUCKET]["softDeletePolicy"] = {"retentionDurationSeconds": "0"}
    secure = SecureServer((host, port + 1), objects, folder)
    threading.Thread(target=secure.serve_forever, daemon=True).start()
    Server((host, port), objects, folder).serve_forever()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
