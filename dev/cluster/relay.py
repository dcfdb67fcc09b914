"""Forwards connections from the machine's loopback to the API server, in threads of the keeper.

It is the only route into the cluster's network.
"""

import contextlib
import socket
import threading


def start(listener: socket.socket) -> None:
    """`listener` belongs to the machine's network; the calling thread, and so every new socket, to the cluster's."""
    threading.Thread(target=_accept, args=(listener,), daemon=True).start()


def _accept(listener: socket.socket) -> None:
    while True:
        client, _ = listener.accept()
        threading.Thread(target=_relay, args=(client, listener.getsockname()), daemon=True).start()


def _relay(client: socket.socket, address: tuple[str, int]) -> None:
    with contextlib.suppress(OSError), client, socket.create_connection(address) as server:
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        requests = threading.Thread(target=_copy, args=(client, server), daemon=True)
        requests.start()
        _copy(server, client)
        requests.join()


def _copy(source: socket.socket, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)  # Also wakes the copy in the other direction.
