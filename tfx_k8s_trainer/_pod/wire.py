"""Bounded JSON lines over a socket, and the two kinds of line in an agent's output."""

from __future__ import annotations

import contextlib
import json
import select
import socket
import threading
from typing import Any

Message = dict[str, Any]

MAX_MESSAGE_BYTES = 4 << 20
PING_SECONDS = 2.0
SILENCE_SECONDS = 20.0  # a peer that is quiet for this long is lost

# Every line of the user's is printed behind RANK_PREFIX, so none can pose as a snapshot.
STATE_PREFIX = "[state] "
RANK_PREFIX = "[rank {}] "


def encode(kind: str, **fields: Any) -> bytes:
    return json.dumps({"type": kind, **fields}, separators=(",", ":")).encode() + b"\n"


class Decoder:
    def __init__(self, limit: int = MAX_MESSAGE_BYTES) -> None:
        self.limit = limit
        self._rest = b""

    def feed(self, data: bytes) -> list[Message]:
        """The messages that this data completes. Anything that is not a message raises ValueError."""
        *lines, self._rest = (self._rest + data).split(b"\n")
        if max(map(len, (*lines, self._rest))) > self.limit:
            raise ValueError("message too long")
        try:
            messages = [json.loads(line) for line in lines]
        except RecursionError:
            raise ValueError("message too deep") from None
        if not all(isinstance(message, dict) and "type" in message for message in messages):
            raise ValueError("not a message")
        return messages


class Link:
    """Any thread may send; one receives."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        self._socket = connection
        self._decoder = Decoder()
        self._sending = threading.RLock()
        self._readable = select.poll()
        self._readable.register(connection, select.POLLIN)

    def send(self, kind: str, **fields: Any) -> None:
        # The receiving side is the one that reports a broken link.
        with self._sending, contextlib.suppress(OSError):
            self._socket.sendall(encode(kind, **fields))

    def receive(self, timeout: float | None = None) -> list[Message]:
        """What arrives within the timeout, perhaps nothing. Raises EOFError once the link is gone."""
        if not self._readable.poll(None if timeout is None else timeout * 1000):
            return []
        try:
            data = self._socket.recv(1 << 16)
            if data:
                return self._decoder.feed(data)
        except (OSError, ValueError):
            pass
        raise EOFError

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # also frees a thread that is stuck sending
        self._socket.close()
