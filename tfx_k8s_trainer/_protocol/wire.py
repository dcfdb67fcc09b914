"""Sends records over a socket, one line of bounded length each, between ranks, agents and the coordinator.

It also has the prefixes by which the driver sorts the lines of an agent's output.
"""

from __future__ import annotations

import select
import socket
import threading

from tfx_k8s_trainer._debug import swallowed
from tfx_k8s_trainer._protocol import codec

MAX_MESSAGE_BYTES = 8 << 20

# Every line of the user's is printed behind RANK_PREFIX, so none can pose as one of the others.
STATE_PREFIX = "[state] "
DEBUG_PREFIX = "[debug] "
RANK_PREFIX = "[rank {}] "


def encode(message: object) -> bytes:
    return codec.encode(message) + b"\n"


class Decoder:
    def __init__(self, limit: int = MAX_MESSAGE_BYTES) -> None:
        self.limit = limit
        self._rest = b""

    def feed(self, data: bytes) -> list[object]:
        """The messages that this data completes. Anything else raises ProtocolError."""
        *lines, self._rest = (self._rest + data).split(b"\n")
        if max(map(len, (*lines, self._rest))) > self.limit:
            raise codec.ProtocolError("message too long")
        return [codec.decode(line) for line in lines]


class Link:
    """Any thread may send; one receives."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        self._socket = connection
        self._decoder = Decoder()
        self._sending = threading.RLock()
        self._readable = select.poll()
        self._readable.register(connection, select.POLLIN)

    def send(self, message: object) -> None:
        with self._sending, swallowed(OSError):  # the receiving side is the one that reports a broken link
            self._socket.sendall(encode(message))

    def receive(self, timeout: float | None = None) -> list[object]:
        """What arrives within the timeout, perhaps nothing. Raises EOFError once the link is gone."""
        if not self._readable.poll(None if timeout is None else timeout * 1000):
            return []
        with swallowed(OSError):
            if data := self._socket.recv(1 << 16):
                return self._decoder.feed(data)
        raise EOFError

    def close(self) -> None:
        with swallowed(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # also frees a thread that is stuck sending
        self._socket.close()
