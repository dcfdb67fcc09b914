"""A connection to the test cluster's API server that shares no code with the trainer's."""

import json
from collections.abc import Iterator
from typing import Any

import urllib3

from dev.cluster.client import Manifest
from dev.cluster.layout import State


class Api:
    def __init__(self, state: State) -> None:
        server = json.loads(state.kubeconfig.read_text())["clusters"][0]["cluster"]["server"]
        keys = {"ca_certs": "ca.crt", "cert_file": "admin.crt", "key_file": "admin.key"}
        files: dict[str, Any] = {option: str(state.keys / name) for option, name in keys.items()}
        self.pool = urllib3.connection_from_url(server, maxsize=32, retries=False, **files)

    def send(self, method: str, path: str, body: Manifest | None = None) -> None:
        """An object that has just gone is no error."""
        headers = {"Content-Type": f"application/{'merge-patch+' if method == 'PATCH' else ''}json"}
        response = self.pool.urlopen(method, path, body and json.dumps(body), headers, timeout=60)
        if response.status >= 300 and response.status != 404:
            raise RuntimeError(f"{method} {path}: {response.data.decode()}")

    def watch_pods(self, namespace: str) -> Any:
        """Returns once the watch is on. The result goes to `events`, and the caller closes it."""
        path = f"/api/v1/namespaces/{namespace}/pods?watch=1&resourceVersion=0&timeoutSeconds=1800"
        return self.pool.urlopen("GET", path, preload_content=False)

    def follow_pods(self, namespace: str) -> Iterator[Manifest]:
        """Endless. The server ends a watch that falls behind; the next one repeats every pod as it is now."""
        while True:
            with self.watch_pods(namespace) as watch:
                yield from events(watch)


def events(response: Any) -> Iterator[Manifest]:
    rest = b""
    for chunk in response.stream():
        *lines, rest = (rest + chunk).split(b"\n")
        for event in map(json.loads, lines):
            if event["type"] == "ERROR":
                raise RuntimeError(f"The watch broke: {event['object']}")
            yield event
