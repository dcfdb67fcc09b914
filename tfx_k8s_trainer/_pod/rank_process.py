"""The agent's handle on one rank."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable

from tfx_k8s_trainer._pod import failure, output, wire
from tfx_k8s_trainer._pod.failure import Failure

STACKS_SIGNAL = signal.SIGUSR2
_OOM_COUNTERS = ("/sys/fs/cgroup/memory/memory.oom_control", "/sys/fs/cgroup/memory.events")


def stacks_file(scratch: str, rank: int) -> str:
    return os.path.join(scratch, f"stacks-{rank}")


class RankProcess:
    """Ranks stay in the agent's process group, so that one signal ends a worker and all that it started."""

    def __init__(self, archive: str, scratch: str, worker: int, rank: int, environment: dict[str, str]) -> None:
        self.worker, self.rank = worker, rank
        self.pump: output.Pump | None = None
        self.alive = True
        self.settled = False  # it has returned or failed, so its exit tells nothing new
        self._stacks = stacks_file(scratch, rank)
        self._kills_before = _count_oom_kills()
        ours, theirs = socket.socketpair()
        self.pipe, sink = os.pipe()
        theirs.set_inheritable(True)
        self.pid = os.posix_spawn(
            sys.executable,
            [sys.executable, archive, "rank", str(rank), str(theirs.fileno()), scratch],
            environment,
            file_actions=[
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                (os.POSIX_SPAWN_DUP2, sink, 1),
                (os.POSIX_SPAWN_DUP2, sink, 2),
            ],
        )
        theirs.close()
        os.close(sink)
        self.link = wire.Link(ours)

    def listen(self, deliver: Callable[[RankProcess, wire.Message], None]) -> None:
        def keep_listening() -> None:
            with contextlib.suppress(EOFError):
                while True:
                    for message in self.link.receive():
                        deliver(self, message)

        self._listener = threading.Thread(target=keep_listening, daemon=True)
        self._listener.start()

    def await_last_words(self) -> None:
        self._listener.join(0.2)  # a forked child may hold the link open

    def signal(self, number: int) -> None:
        if self.alive:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def read_stacks(self) -> str:
        try:
            with open(self._stacks, errors="replace") as file:
                return file.read(1 << 20)
        except OSError:
            return ""

    def note(self, text: str) -> None:
        """Adds to the rank's log."""
        if self.pump:
            self.pump.notes.append(text.encode() + b"\n")

    def ran_out_of_memory(self) -> bool:
        return _count_oom_kills() > self._kills_before

    def explain_exit(self, status: int) -> Failure:
        """For a rank that ended without a word."""
        lines = self.pump.tail.split(b"\n")[-30:] if self.pump else []
        tail = "\n".join(output.readable(line) for line in lines).strip()
        detail = f"Its last output:\n{tail}" if tail else ""
        code = os.waitstatus_to_exitcode(status)
        # TensorFlow and JAX end the process themselves when a peer dies.
        consequence = code in (1, -signal.SIGABRT) and failure.blames_a_peer(tail)
        if code >= 0:
            summary = f"exited with code {code} before run_fn returned"
            return Failure("exit", self.worker, self.rank, summary, detail, consequence=consequence)
        if -code == signal.SIGKILL and self.ran_out_of_memory():
            return Failure("memory", self.worker, self.rank, "ran out of memory")
        name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
        summary = f"was killed by {name} ({(signal.strsignal(-code) or 'unknown').lower()})"
        return Failure("signal", self.worker, self.rank, summary, detail, consequence=consequence)


def _count_oom_kills() -> int:
    for path in _OOM_COUNTERS:
        with contextlib.suppress(OSError, KeyError), open(path) as counters:
            return int(dict(line.split() for line in counters)["oom_kill"])
    return 0
