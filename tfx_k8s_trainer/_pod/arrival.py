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
from tfx_k8s_trainer._errors import ConfigError
from tfx_k8s_trainer._pod import wire
from tfx_k8s_trainer._pod.briefing import Briefing
from tfx_k8s_trainer._pod.failure import SetupError
from tfx_k8s_trainer._pod.layout import RunFolder, Ticket

_NETWORK_FILE_SYSTEM_LAG = 3.0
_CLOUD_CREDENTIALS_LAG = 30.0  # a new pod may not get its identity at once
_RETRY_SECONDS = 0.05


def storage_error(briefing: Briefing, verb: str, path: str, error: OSError) -> SetupError:
    if _storage.is_uri(path):
        cure = "Give the workers access to the bucket, through service_account or env."
    elif briefing.local:
        cure = "Check the folder's permissions."
    else:
        cure = "In volumes, mount the storage that holds it, writable and at the same path as the pipeline sees it."
    return SetupError(f"cannot {verb} {path} ({error.strerror or error})", cure)


def read_ticket(briefing: Briefing) -> Ticket:
    """The ticket was written for this launch, so an old copy of the folder does not pass for the shared one."""
    deadline = time.monotonic() + (
        _CLOUD_CREDENTIALS_LAG if _storage.is_uri(briefing.run_dir) else _NETWORK_FILE_SYSTEM_LAG
    )
    while True:
        try:
            ticket = RunFolder(briefing.run_dir).read_ticket()
            if ticket.launch == briefing.launch:
                return ticket
            raise OSError("it holds another run's files")
        except ConfigError as error:
            raise SetupError(f"has no library to read {briefing.run_dir}", str(error)) from None
        except OSError as error:
            if time.monotonic() > deadline:
                raise storage_error(briefing, "see the pipeline root at", briefing.run_dir, error) from None
            _storage.reconnect()
            time.sleep(0.5)


def claim_attempt(briefing: Briefing, say: Callable[[str], None]) -> Ticket:
    """When a queue resumes a Job, its new worker 0 must wait for the executor to open the next attempt."""
    folder = RunFolder(briefing.run_dir)
    while True:
        ticket = read_ticket(briefing)
        claim = folder.claim(ticket)
        try:
            if not _storage.exists(claim):
                _storage.write(claim, b"")
                return ticket
        except OSError as error:
            raise storage_error(briefing, "write to the pipeline root at", briefing.run_dir, error) from None
        say(f"Attempt {ticket.attempt} has had its turn; waiting for the next.")
        time.sleep(1)


def unpack_code(briefing: Briefing, target: str) -> None:
    """Real files rather than a zip on sys.path: AutoGraph and tracebacks need the source."""
    path = RunFolder(briefing.run_dir).code
    try:
        content = _storage.read(path)
    except OSError as error:
        raise storage_error(briefing, "read", path, error) from None
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        archive.extractall(target)


def prepare_checkpoints(briefing: Briefing) -> None:
    try:
        _storage.make_folder(briefing.checkpoint_dir)
    except OSError as error:
        raise storage_error(briefing, "make the checkpoint_dir", briefing.checkpoint_dir, error) from None


def unseen_input(briefing: Briefing) -> str | None:
    """The first local input that is missing here. Not an error, as a run_fn need not read it."""
    arguments = briefing.task.fn_args
    paths = [os.path.dirname(pattern) for pattern in arguments.get("train_files") or ()]
    paths += [arguments.get(name) for name in ("transform_graph_path", "schema_path", "base_model")]
    local = (path for path in paths if path and not _storage.is_uri(path))
    return next((path for path in local if not os.path.exists(path) and not glob.glob(path)), None)


def join(briefing: Briefing, worker: int, say: Callable[[str], None]) -> tuple[wire.Link, list[wire.Message]]:
    """Dials the hub until it answers; the executor's startup_timeout bounds this. Returns its first messages."""
    host = briefing.hosts[0] if worker else "127.0.0.1"
    started = told_at = time.monotonic()
    while True:
        waited = time.monotonic() - started
        try:
            # Until the Service is programmed on this node packets vanish, so early tries must be brief.
            connection = socket.create_connection((host.encode(), briefing.hub_port), min(0.1 + waited / 10, 3))  # type: ignore[arg-type]
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return _introduce(wire.Link(connection), briefing, worker)
        except (OSError, EOFError) as error:
            if time.monotonic() - told_at > 30:
                told_at = time.monotonic()
                say(f"Waiting for worker 0 at {host}:{briefing.hub_port}: {error or 'turned away'}")
        time.sleep(min(_RETRY_SECONDS * (1 + len(briefing.hosts) / 16) + waited / 50, 2))


def _introduce(link: wire.Link, briefing: Briefing, worker: int) -> tuple[wire.Link, list[wire.Message]]:
    link.send("hello", token=briefing.token, worker=worker)
    try:
        messages = link.receive(wire.SILENCE_SECONDS)
        if not messages or messages[0]["type"] != "welcome":
            raise EOFError
    except EOFError:
        link.close()
        raise
    return link, messages
