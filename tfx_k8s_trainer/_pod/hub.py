"""The meeting point in worker 0: one thread that serves every agent's connection."""

from __future__ import annotations

import contextlib
import hmac
import os
import resource
import selectors
import socket
import threading
import time

from tfx_k8s_trainer._pod import wire
from tfx_k8s_trainer._pod.briefing import LISTENER_VARIABLE, Briefing
from tfx_k8s_trainer._pod.console import Console
from tfx_k8s_trainer._pod.group import Group
from tfx_k8s_trainer._pod.layout import RunFolder, Ticket
from tfx_k8s_trainer._pod.publisher import Publisher

_TICK_SECONDS = 0.1
_MAX_STRANGERS = 512
_MAX_HELLO_BYTES = 1024


class _Peer:
    def __init__(self, connection: socket.socket, now: float) -> None:
        self.connection = connection
        self.decoder = wire.Decoder(_MAX_HELLO_BYTES)
        self.worker: int | None = None  # a stranger until it shows the token
        self.heard_at = now


class Hub(threading.Thread):
    def __init__(self, briefing: Briefing, ticket: Ticket, console: Console) -> None:
        super().__init__(daemon=True)
        self._briefing, self._ticket, self._console = briefing, ticket, console
        self._group = Group(briefing, ticket.attempt)
        self._publisher = Publisher(RunFolder(briefing.run_dir), ticket, console)
        self._peers: dict[socket.socket, _Peer] = {}
        self._listener = _listen(briefing.hub_port)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._capacity = len(briefing.hosts) + _MAX_STRANGERS
        _allow_open_files(self._capacity + 256)

    def run(self) -> None:
        try:
            self._serve()
            self._publisher.finish(self._group)
        finally:
            for connection in (self._listener, *self._peers):
                connection.close()

    def _serve(self) -> None:
        pinged_at = time.monotonic()
        while True:
            for key, _ in self._selector.select(_TICK_SECONDS):
                if key.data is None:
                    self._accept()
                elif key.data.connection in self._peers:
                    self._read(key.data)
            now = time.monotonic()
            if now - pinged_at >= wire.PING_SECONDS:
                self._drop_the_silent(now, stood_still=now - pinged_at - wire.PING_SECONDS)
                self._broadcast(wire.encode("ping"))
                pinged_at = now
            if self._publisher.fenced:
                self._group.fence(now)
            self._group.tick(now)
            while self._group.outbox:
                kind, fields = self._group.outbox.pop(0)
                self._broadcast(wire.encode(kind, **fields))
            if self._group.phase == "ended":
                return
            self._publisher.offer(self._group, now)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            connection, _ = self._listener.accept()
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if len(self._peers) >= self._capacity:  # the oldest stranger makes room
                self._drop(next(peer for peer in self._peers.values() if peer.worker is None), "")
            peer = self._peers[connection] = _Peer(connection, time.monotonic())
            self._selector.register(connection, selectors.EVENT_READ, peer)

    def _read(self, peer: _Peer) -> None:
        try:
            data = peer.connection.recv(1 << 16)
            messages = peer.decoder.feed(data)
        except BlockingIOError:
            return
        except (OSError, ValueError):
            data = b""
        if not data:
            self._drop(peer, "closed its connection to the group without a word")
        elif peer.worker is None:
            if messages:
                self._greet(peer, messages[0])
        else:
            peer.heard_at = time.monotonic()
            for message in messages:
                if message["type"] == "output":
                    self._console.write(*message["lines"])
                else:
                    self._group.receive(peer.worker, message, peer.heard_at)

    def _greet(self, peer: _Peer, hello: wire.Message) -> None:
        token = str(hello.get("token")).encode(errors="replace")
        if not hmac.compare_digest(token, self._briefing.token.encode()) or not self._group.admits(hello["worker"]):
            self._drop(peer, "")
            return
        peer.worker, peer.decoder.limit = hello["worker"], wire.MAX_MESSAGE_BYTES
        self._group.join(hello["worker"])
        self._send(peer, wire.encode("welcome", attempt=self._ticket.attempt))

    def _broadcast(self, data: bytes) -> None:
        for peer in [peer for peer in self._peers.values() if peer.worker is not None]:
            self._send(peer, data)

    def _send(self, peer: _Peer, data: bytes) -> None:
        # If this fails the peer has gone, perhaps with last words still unread; reading will tell.
        with contextlib.suppress(OSError):
            peer.connection.send(data)

    def _drop_the_silent(self, now: float, stood_still: float) -> None:
        for peer in list(self._peers.values()):
            peer.heard_at += stood_still  # time in which this thread did not run is not the peer's silence
            if now - peer.heard_at > wire.SILENCE_SECONDS:
                self._drop(peer, f"has been silent for {wire.SILENCE_SECONDS:g} s")

    def _drop(self, peer: _Peer, how: str) -> None:
        self._selector.unregister(peer.connection)
        del self._peers[peer.connection]
        peer.connection.close()
        if peer.worker is not None:
            self._group.lose(peer.worker, how, time.monotonic())


def _listen(port: int) -> socket.socket:
    inherited = os.environ.pop(LISTENER_VARIABLE, None)
    if inherited:
        listener = socket.socket(fileno=int(inherited))
        listener.set_inheritable(False)
    elif socket.has_dualstack_ipv6():
        listener = socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    else:
        listener = socket.create_server(("", port))
    listener.listen(2048)
    listener.setblocking(False)
    return listener


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
