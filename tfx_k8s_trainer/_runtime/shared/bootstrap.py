"""What an agent does before it is part of the group: prove the storage, fetch the code, find the hub."""

from __future__ import annotations

import glob
import io
import os
import socket
import time
import zipfile
from collections.abc import Callable

from tfx_k8s_trainer import _storage
from tfx_k8s_trainer._debug import swallowed
from tfx_k8s_trainer._protocol import access, codec, folder, messages, timeouts, wire
from tfx_k8s_trainer._protocol.folder import RunFolder, Ticket
from tfx_k8s_trainer._protocol.group_status import Snapshot
from tfx_k8s_trainer._protocol.job_spec import POD_VARIABLE, SUCCESSOR_VARIABLE, Briefing

_RETRY_SECONDS = 0.05
_TELL_SECONDS = 30.0
_CHECK_SECONDS = 10.0
_OUTAGE_SECONDS = 120.0  # storage that has worked for this launch may only be away

Say = Callable[[str], None]


def read_ticket(briefing: Briefing) -> Ticket:
    if briefing.ticket:
        folder.write(RunFolder(briefing.run_dir).ticket, briefing.ticket)
    patience = _OUTAGE_SECONDS if SUCCESSOR_VARIABLE in os.environ else 0
    return access.read_ticket(briefing.run_dir, briefing.launch, briefing.local, patience)


def insist(briefing: Briefing, verb: str, path: str, action: Callable[[], object], say: Say) -> None:
    """Waits while storage is full or away. The engine's startup_timeout bounds that, or else the lease."""
    told_at = -_TELL_SECONDS
    while True:
        try:
            action()
            return
        except OSError as error:
            if not access.may_pass(error):
                raise access.denied(verb, path, error, briefing.local) from None
            if time.monotonic() - told_at >= _TELL_SECONDS:
                told_at = time.monotonic()
                say(f"Waiting: cannot {verb} {path} ({error.strerror or error}).")
            time.sleep(1)


def unpack_code(briefing: Briefing, target: str, say: Say) -> None:
    """Real files rather than a zip on sys.path: AutoGraph and tracebacks need the source."""

    def unpack() -> None:
        with zipfile.ZipFile(io.BytesIO(_storage.read(path))) as archive:
            archive.extractall(target)

    path = RunFolder(briefing.run_dir).code
    if not briefing.ticket:
        insist(briefing, "read", path, unpack, say)


def prove_writing(briefing: Briefing, worker: int, say: Say) -> None:
    proof, checkpoints = RunFolder(briefing.run_dir).proof(worker), briefing.checkpoint_dir
    insist(briefing, "write to the pipeline root at", briefing.run_dir, lambda: _storage.write(proof, b""), say)
    insist(briefing, "make the checkpoint_dir", checkpoints, lambda: _storage.make_folder(checkpoints), say)


def unseen_input(briefing: Briefing) -> str | None:
    """The first local input that is missing here. Not an error, as the task need not read it."""
    local = (path for path in briefing.task.inputs if not _storage.is_uri(path))
    return next((path for path in local if not os.path.exists(path) and not glob.glob(path)), None)


def is_over(briefing: Briefing) -> bool:
    """For a worker that has missed the hub's last word."""
    run = RunFolder(briefing.run_dir)
    with swallowed(OSError):
        ticket, state = folder.read(Ticket, run.ticket), folder.read(Snapshot, run.state)
        has_ended = state is not None and (state.launch, state.phase) == (briefing.launch, "ended")
        own = folder.read(Ticket, run.ticket_of(briefing.launch))
        return has_ended or bool(own and ticket and own.is_revoked_by(ticket)) or _storage.exists(run.result)
    return False


def join(briefing: Briefing, worker: int, say: Say) -> tuple[wire.Link, list[object]] | None:
    """Dials the hub until it answers, and returns its first messages. None if the run is over."""
    host = briefing.hosts[0] if worker else "127.0.0.1"
    started = told_at = checked_at = time.monotonic()
    while True:
        waited = time.monotonic() - started
        try:
            # Until the Service is programmed on this node packets vanish, so tries must be brief, early ones above all.
            patience = min(0.1 + waited / 30, 2)
            connection = socket.create_connection((host.encode(), briefing.hub_port), patience)  # type: ignore[arg-type]
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return _introduce(wire.Link(connection), briefing, worker)
        except (OSError, EOFError) as error:
            if time.monotonic() - told_at > _TELL_SECONDS:
                told_at = time.monotonic()
                say(f"Waiting for worker 0 at {host}:{briefing.hub_port}: {str(error) or 'turned away'}")
        if time.monotonic() - checked_at > _CHECK_SECONDS:
            checked_at = time.monotonic()
            if is_over(briefing):
                return None
        time.sleep(min(_RETRY_SECONDS * (1 + len(briefing.hosts) / 16) + waited / 50, 2))


def _introduce(link: wire.Link, briefing: Briefing, worker: int) -> tuple[wire.Link, list[object]]:
    link.send(messages.Hello(briefing.token, worker, os.environ[POD_VARIABLE]))
    try:
        first = link.receive(timeouts.AGENT_SILENCE)
        if first[:1] and isinstance(first[0], messages.Welcome):
            return link, first[1:]
        raise EOFError
    except (EOFError, codec.ProtocolError):
        link.close()
        raise EOFError from None
