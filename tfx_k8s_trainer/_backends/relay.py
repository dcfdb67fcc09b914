"""Reads what an agent leaves for the executor: worker 0's output, and any worker's termination message."""

from __future__ import annotations

import contextlib
import json
import logging
import signal
import threading
from collections.abc import Iterable, Iterator

from tfx_k8s_trainer._backends import Emit
from tfx_k8s_trainer._pod import output, snapshot, wire
from tfx_k8s_trainer._pod.failure import Failure

_log = logging.getLogger("tfx_k8s_trainer.output")
_MAX_LINE_BYTES = 8 << 20  # Kubernetes stores no object as large


class Relay:
    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self.complete = threading.Event()

    def take(self, line: bytes) -> None:
        if not line.startswith(wire.STATE_PREFIX.encode()):
            _log.info("%s", output.readable(line))
        elif state := snapshot.decode(line[len(wire.STATE_PREFIX) :]):
            if state.phase == "ended":
                self.complete.set()
            self._emit(state)


def split_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Whole lines only. An overlong one is cut, so memory stays bounded."""
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        rest = rest[:_MAX_LINE_BYTES]
        yield from lines


def explain_exit(worker: int, code: int, message: str) -> Failure | None:
    """`message` is the agent's termination message or, if it left none, the end of its output."""
    if code == 0:
        return None
    with contextlib.suppress(ValueError, TypeError):
        return Failure(*json.loads(message))
    # The first line may be the end of a snapshot, without its prefix.
    lines = [line for line in message.splitlines() if not line.endswith("]}") and wire.STATE_PREFIX not in line]
    tail = "\n".join(lines[-30:])
    detail = f"Its last output:\n{tail}" if tail else ""
    number = -code if code < 0 else code - 128
    if number == signal.SIGTERM:
        return Failure("lost", worker, None, "received SIGTERM while it was starting")
    if number in list(signal.Signals):
        return Failure("signal", worker, None, f"was killed by {signal.Signals(number).name}", detail)
    return Failure("exit", worker, None, f"lost its agent, which exited with code {code}", detail)
