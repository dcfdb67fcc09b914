"""A GCS emulator on loopback, with the bucket "ml", that counts what it serves."""

import contextlib
import dataclasses
import functools
import http.server
import threading

from gcp_storage_emulator import server, storage
from gcp_storage_emulator.handlers import buckets


@dataclasses.dataclass
class Bucket:
    env: dict[str, str]  # leads gcsfs here
    store: storage.Storage
    downloads: list[str] = dataclasses.field(default_factory=list)  # their addresses
    bytes_served: int = 0

    def put(self, name, content):
        described = {"name": name, "bucket": "ml", "size": str(len(content)), "crc32c": "", "md5Hash": ""}
        self.store.create_file("ml", name, content, {**described, "generation": str(hash(content))})


@contextlib.contextmanager
def serving():
    class Handler(server.RequestHandler):
        def do_GET(self):  # noqa: N802 - http.server names it
            if "alt=media" in self.path:
                bucket.downloads.append(self.path)
            return super().do_GET()

        def send_header(self, keyword, value):
            if keyword == "Content-Length":
                bucket.bytes_served += int(value)
            super().send_header(keyword, value)

    class Server(http.server.HTTPServer):
        request_queue_size = 256

    store = storage.Storage(use_memory_fs=True)
    buckets.create_bucket("ml", store)
    with Server(("127.0.0.1", 0), functools.partial(Handler, store)) as listener:
        env = {
            "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{listener.server_port}",
            "FSSPEC_GS": '{"token": "anon"}',
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # or gcsfs asks Google what kind of bucket it is
        }
        bucket = Bucket(env, store)
        threading.Thread(target=listener.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield bucket
        finally:
            listener.shutdown()
