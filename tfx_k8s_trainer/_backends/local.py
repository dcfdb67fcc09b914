"""Workers as process groups on this machine, running the same agent as a pod does."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

from tfx_k8s_trainer._backends import Emit, archive, relay
from tfx_k8s_trainer._config import values
from tfx_k8s_trainer._errors import ConfigError, TrainingError
from tfx_k8s_trainer._events import WorkerStatus
from tfx_k8s_trainer._plan import Plan
from tfx_k8s_trainer._pod import briefing, devices
from tfx_k8s_trainer._pod.layout import VOID_TICKET

_log = logging.getLogger(__name__)
MAX_LOCAL_RANKS = 128
_LOOPBACK = "127.0.0.1"
_EVICTION_SECONDS = 60


class LocalBackend:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._gpus: list[str] = []
        self._lock_path = Path(tempfile.gettempdir(), f"tfx-k8s-trainer-{os.getuid()}-{plan.name}.lock")
        self._lock: int | None = None

    def prepare(self, warn: Callable[[str], None]) -> tuple[str, str]:
        plan, args = self._plan, self._plan.args
        if plan.size * plan.ranks_per_worker > MAX_LOCAL_RANKS:
            raise ConfigError(f"The local backend runs at most {MAX_LOCAL_RANKS} ranks. Ask for fewer workers.")
        if args.num_gpus_per_worker and args.env.get(devices.VISIBLE) != "":
            listed = args.env.get(devices.VISIBLE, os.environ.get(devices.VISIBLE))
            present = range(devices.find_hardware(args.gpu_resource).gpus)
            self._gpus = (
                [gpu.strip() for gpu in str(listed).split(",") if gpu] if listed is not None else [*map(str, present)]
            )
            if len(self._gpus) < args.num_workers * args.num_gpus_per_worker:
                raise ConfigError(
                    f"{args.num_workers} worker(s) with {args.num_gpus_per_worker} GPU(s) each need more GPUs than the "
                    f"{len(self._gpus)} visible on this machine. Ask for fewer. {devices.CPU_INSTEAD['gpu']}"
                )
        return "", ""

    def evict_earlier_run(self) -> None:
        """An earlier executor holds the lock while it lives, and its group ends when the ticket is not its own."""
        deadline = time.monotonic() + _EVICTION_SECONDS
        while not self._try_lock():
            if time.monotonic() > deadline:
                raise TrainingError(f"An earlier run of {self._plan.name} on this machine does not stop. End it first.")
            self._plan.folder.write_ticket(VOID_TICKET)
            _log.info("Waiting for an earlier run of this step to stop.")
            time.sleep(2)

    def _try_lock(self) -> bool:
        lock = os.open(self._lock_path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        with contextlib.suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(lock), self._lock_path.stat()):  # its last holder may have removed it
                self._lock = lock
                return True
        os.close(lock)
        return False

    def new_launch(self, name: str, emit: Emit) -> _LocalLaunch:
        return _LocalLaunch(self._plan, name, emit, self._gpus)

    def close(self) -> None:
        if self._lock is not None:
            self._lock_path.unlink(missing_ok=True)
            os.close(self._lock)


class _LocalLaunch:
    grace_seconds = 30.0

    def __init__(self, plan: Plan, name: str, emit: Emit, gpus: list[str]) -> None:
        self._plan, self.name, self._emit, self._gpus = plan, name, emit, gpus
        self._relay = relay.Relay(emit)
        self._folder = Path(tempfile.mkdtemp(prefix="tfx-k8s-trainer-"))
        self._held = contextlib.ExitStack()
        self._agents: list[tuple[subprocess.Popen[bytes], threading.Thread]] = []

    def start(self, pause: float) -> None:
        time.sleep(pause)
        plan = self._plan
        literal = {name: value for name, value in plan.args.env.items() if isinstance(value, str)}
        with socket.create_server((_LOOPBACK, 0)) as listener:
            brief = plan.briefing(
                self.name,
                secrets.token_hex(16),
                hosts=[_LOOPBACK] * plan.size,
                ports=self._reserve_ports(plan.size * plan.ranks_per_worker),
                hub_port=listener.getsockname()[1],
                local=True,
                user_variables=tuple(literal),
                secret_variables=tuple(plan.args.env.keys() - literal.keys()),
                search_path=tuple(os.path.abspath(entry) for entry in sys.path),
                grace_seconds=self.grace_seconds,
            )
            (self._folder / briefing.ARCHIVE_FILE).write_bytes(archive.build())
            (self._folder / briefing.BRIEFING_FILE).write_bytes(brief.encode())
            inherited = {name: value for name, value in os.environ.items() if name not in plan.uninherited}
            for worker in range(plan.size):
                self._spawn(worker, {**inherited, **literal, **self._variables(worker)}, listener.fileno())

    def _reserve_ports(self, count: int) -> list[int]:
        with contextlib.ExitStack() as briefly:
            # Linux lets a framework listen on a port that is held like this, and gives it to nobody else meanwhile.
            holder = self._held if sys.platform == "linux" else briefly
            sockets = [holder.enter_context(socket.socket()) for _ in range(count)]
            for reserved in sockets:
                reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                reserved.bind((_LOOPBACK, 0))
            return [reserved.getsockname()[1] for reserved in sockets]

    def _variables(self, worker: int) -> dict[str, str]:
        args, count = self._plan.args, self._plan.args.num_gpus_per_worker
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        share = cores // self._plan.size
        own_gpus = self._gpus[worker * count : (worker + 1) * count] if worker < args.num_workers else []
        return {
            briefing.INDEX_VARIABLE: str(worker),
            briefing.OFFSET_VARIABLE: "0",
            briefing.CPUS_VARIABLE: str(min(share, int(values.quantity(str(args.cpus_per_worker or cores))))),
            briefing.SCRATCH_VARIABLE: str(self._folder / str(worker)),
            briefing.TERMINATION_VARIABLE: str(self._folder / str(worker) / "termination"),
            devices.VISIBLE: ",".join(own_gpus) if count else str(args.env.get(devices.VISIBLE, "")),
        }

    def _spawn(self, worker: int, environment: dict[str, str], listener: int) -> None:
        scratch = self._folder / str(worker)
        scratch.mkdir()
        with open(scratch / "errors", "wb") as errors:
            agent = subprocess.Popen(
                [sys.executable, str(self._folder / briefing.ARCHIVE_FILE)],
                env=environment if worker else {**environment, briefing.LISTENER_VARIABLE: str(listener)},
                stdin=subprocess.PIPE,  # never written to: when it closes, the agent knows that we are gone
                stdout=subprocess.DEVNULL if worker else subprocess.PIPE,
                stderr=errors,
                pass_fds=() if worker else (listener,),
                start_new_session=True,
                bufsize=0,
            )
        watcher = threading.Thread(target=self._watch, args=(worker, agent, scratch), daemon=True)
        self._agents.append((agent, watcher))
        self._emit(WorkerStatus(worker, "running"))
        watcher.start()

    def _watch(self, worker: int, agent: subprocess.Popen[bytes], scratch: Path) -> None:
        if agent.stdout:
            with agent.stdout as pipe:
                for line in relay.split_lines(iter(lambda: pipe.read(1 << 16), b"")):
                    self._relay.take(line)
        code = agent.wait()
        _kill_group(agent)
        last_words = next(path for path in (scratch / "termination", scratch / "errors") if path.exists())
        failure = relay.explain_exit(worker, code, last_words.read_text(errors="replace")[-8000:])
        self._emit(WorkerStatus(worker, "exited", failure=failure))

    def carry_over(self, emit: Emit) -> bool:
        return False

    def stop(self, finished: set[int], restarting: bool) -> bool:
        if finished:
            self._relay.complete.wait(2)
        elif self._agents:
            self._agents[0][1].join(3)  # the hub sees that its ticket is void, and has the logs saved
        for agent, watcher in self._agents:
            if watcher.is_alive():
                _kill_group(agent)
        for agent, watcher in self._agents:
            watcher.join(30)
            if agent.stdin:
                agent.stdin.close()
        self._held.close()
        shutil.rmtree(self._folder, ignore_errors=True)
        return False


def _kill_group(agent: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS says the latter of a group of zombies
        os.killpg(agent.pid, signal.SIGKILL)
