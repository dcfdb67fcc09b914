"""Reads what a rank prints, for the agent. It masks secrets, saves all to the log, and shows a bounded part live."""

from __future__ import annotations

import json
import os
import select
import threading
import time
from collections.abc import Callable, Iterable, Mapping

from tfx_k8s_trainer import _debug
from tfx_k8s_trainer._protocol.job_spec import is_secret_name
from tfx_k8s_trainer._protocol.logfile import LogFile, readable

_LINES_A_SECOND = 100
_BURST = 1000
# Passing on each line by itself wakes every process between here and the driver, at the cost of training's cores.
_GATHER_SECONDS = 0.25
_BUSY_BYTES = 1 << 13  # with this much waiting the pipe may fill, and the rank would wait for us
_TAIL_BYTES = 4000
_MAX_HELD_BYTES = 1 << 16
_SHORTEST_SECRET = 6  # masking "1" or "true" would ruin the log and hide nothing


class Mask:
    """Hides the values of variables that come from a Secret, or are named like one."""

    def __init__(self, environment: Mapping[str, str], secret_names: Iterable[str]) -> None:
        values = (environment.get(name, "") for name in {*filter(is_secret_name, environment), *secret_names})
        lines = {line.strip() for value in values if not _is_path(value) for line in value.splitlines()}
        forms = {form for line in lines if len(line) >= _SHORTEST_SECRET for form in (line, json.dumps(line)[1:-1])}
        self._secrets = sorted(map(os.fsencode, forms), key=len, reverse=True)
        self.longest = len(self._secrets[0]) if self._secrets else 0

    def data(self, data: bytes) -> bytes:
        for secret in self._secrets:
            data = data.replace(secret, b"***")
        return data

    def text(self, text: str) -> str:
        return self.data(text.encode(errors="replace")).decode(errors="replace")


def _is_path(value: str) -> bool:
    """A key may start with a slash too, so the folder must exist."""
    folder = os.path.dirname(value)
    return value.startswith("/") and (os.path.exists(value) or (folder != "/" and os.path.isdir(folder)))


class Throttle:
    """Picks the lines to show live, and says how many it left out."""

    def __init__(self, now: float) -> None:
        self._allowance, self._at, self._left_out, self._told_at = float(_BURST), now, 0, now

    def select(self, data: bytes, now: float, last: bool = False) -> list[str]:
        self._allowance = min(_BURST, self._allowance + (now - self._at) * _LINES_A_SECOND)
        self._at = now
        shown = []
        if self._left_out and (last or now - self._told_at >= 5):
            shown.append(f"[{self._left_out:,} lines are only in this rank's log file]")
            self._left_out, self._told_at = 0, now
        if data:
            count = data.count(b"\n", 0, -1) + 1
            taken = min(count, int(self._allowance))
            shown += [readable(line) for line in data.split(b"\n", taken)[:taken]]
            self._allowance -= taken
            self._left_out += count - taken
        return shown


class Pump:
    """Empties a rank's pipe. When storage is slow the rank waits, so nothing is lost and memory stays bounded."""

    def __init__(self, pipe: int, log: LogFile, mask: Mask, show: Callable[[list[str]], None]) -> None:
        self._pipe, self._log, self._mask, self._show = pipe, log, mask, show
        self._throttle = Throttle(time.monotonic())
        self._stop_by = float("inf")
        self._finishing = threading.Event()
        self.tail = b""
        self._printed = False
        self.notes: list[bytes] = []  # from the agent, for the file alone
        self._thread = _debug.start_thread(
            self._run, lambda error: show([f"[the rest of this log is lost: {error!r}]"])
        )

    def take_printed(self) -> bool:
        printed, self._printed = self._printed, False
        return printed

    def finish(self, timeout: float) -> None:
        """Takes what is in the pipe now; a child of the rank may keep it open for ever."""
        self._stop_by = min(self._stop_by, time.monotonic() + 1)
        self._finishing.set()
        self._thread.join(timeout)

    def _run(self) -> None:
        pipe = select.poll()
        pipe.register(self._pipe, select.POLLIN)
        held = b""
        while time.monotonic() < self._stop_by:
            if pipe.poll(100):
                data = os.read(self._pipe, 1 << 16)
                if not data:
                    break
                held = self._pass_on_whole_lines(held + data)
                if len(data) < _BUSY_BYTES:
                    self._finishing.wait(_GATHER_SECONDS)
            elif self._finishing.is_set():
                break
            else:
                self._pass_on(b"")
        self._pass_on(held)
        self._pass_on(b"", last=True)
        self._log.close()
        with _debug.swallowed(OSError):
            os.close(self._pipe)

    def _pass_on_whole_lines(self, data: bytes) -> bytes:
        data = self._mask.data(data)
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        if len(data) - end > _MAX_HELD_BYTES + self._mask.longest:
            end = len(data) - self._mask.longest  # what stays may be the start of a secret
        self._pass_on(data[:end])
        return data[end:]

    def _pass_on(self, data: bytes, last: bool = False) -> None:
        self._log.append(data)
        while self.notes:
            self._log.append(self.notes.pop(0))
        if data:
            self._printed, self.tail = True, (self.tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        lines = self._throttle.select(data, time.monotonic(), last)
        if lines:
            self._show(lines)
