"""The first process of a worker. It starts the ranks, watches them, and speaks for them to the hub."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import queue
import signal
import threading
import time
from collections.abc import Callable

from tfx_k8s_trainer._pod import arrival, devices, environment, output, wire
from tfx_k8s_trainer._pod.briefing import Briefing
from tfx_k8s_trainer._pod.console import Console
from tfx_k8s_trainer._pod.failure import Failure, SetupError, shorten
from tfx_k8s_trainer._pod.layout import RunFolder
from tfx_k8s_trainer._pod.logfile import LogFile
from tfx_k8s_trainer._pod.rank_process import STACKS_SIGNAL, RankProcess

LIVE_RANKS = 16  # the output of higher ranks is only in their log files and their own pod's log
_SAVE_LOGS_SECONDS = 25.0
_STACKS_SECONDS = 0.3


class Agent:
    """Other threads and the signal handler only post work; the main thread does it, in order."""

    def __init__(self, briefing: Briefing, worker: int, archive: str, scratch: str, console: Console) -> None:
        self._briefing, self._worker, self._archive, self._scratch = briefing, worker, archive, scratch
        self._console = console
        self._work: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._mask = output.Mask(os.environ, briefing.secret_variables)
        self._ranks: list[RankProcess] = []
        self._leave_at = math.inf
        self._leaving = False
        self._lost_hub: Failure | None = None

    def run(self) -> Failure | None:
        """Returns what the hub could not be told, if anything. Raises SetupError before joining."""
        warnings = self._start_ranks()
        self._hub, first = arrival.join(self._briefing, self._worker, self._console.write)
        signal.signal(signal.SIGTERM, lambda *_: self._post(self._hub.send, "sigterm"))
        for message in first:
            self._post(self._on_hub_message, message)
        for text in warnings:
            self._post(self._warn, text)
        for rank in self._ranks:
            rank.listen(functools.partial(self._post, self._on_rank_message))
        for target in (self._listen_to_hub, self._reap):
            threading.Thread(target=target, daemon=True).start()
        while not self._leaving or any(rank.alive for rank in self._ranks):
            with contextlib.suppress(queue.Empty):
                self._work.get(timeout=0.5)()
            if time.monotonic() > self._leave_at:
                self._warn("A rank was slow to exit after run_fn returned, and was killed. Look for a live thread.")
                self._abort()
                break
        self._leave()
        return self._lost_hub

    def _post(self, function: Callable[..., None], *arguments: object) -> None:
        self._work.put(functools.partial(function, *arguments))

    def _start_ranks(self) -> list[str]:
        briefing, worker = self._briefing, self._worker
        hardware = devices.find_hardware(briefing.gpu_resource)
        kind = devices.promised(briefing, worker, os.environ)
        if kind and not briefing.local and not (hardware.gpus if kind == "gpu" else hardware.tpus):
            cure = f"Check the node's drivers and device plugin. {devices.CPU_INSTEAD[kind]}"
            raise SetupError(f"was promised {kind.upper()}s and sees none", cure)
        allocation = devices.allocate(briefing, worker, os.environ, hardware)
        arrival.unpack_code(briefing, os.path.join(self._scratch, "code"))
        arrival.prepare_checkpoints(briefing)
        for rank in briefing.ranks_of(worker):
            variables = environment.for_rank(briefing, rank, os.environ, allocation.gpus)
            self._ranks.append(RankProcess(self._archive, self._scratch, worker, rank, variables))
        warnings = [allocation.warning] if allocation.warning else []
        if not briefing.local and (unseen := arrival.unseen_input(briefing)):
            warnings.append(f"Workers cannot see the input {unseen}. If run_fn reads it, mount it through volumes.")
        return warnings

    def _listen_to_hub(self) -> None:
        heard_at = pinged_at = time.monotonic()
        with contextlib.suppress(EOFError):
            while True:
                messages = self._hub.receive(wire.PING_SECONDS / 2)
                now = time.monotonic()
                heard_at = now if messages else heard_at
                if now - heard_at > wire.SILENCE_SECONDS:
                    break
                for message in messages:
                    self._post(self._on_hub_message, message)
                if now - pinged_at >= wire.PING_SECONDS / 2:
                    pinged_at = now
                    self._ping()
        self._hub.close()
        self._post(self._on_hub_lost)

    def _ping(self) -> None:
        pumps = [rank.pump for rank in self._ranks if rank.pump and rank.pump.printed]
        for pump in pumps:
            pump.printed = False
        self._hub.send("ping", printed=bool(pumps))

    def _reap(self) -> None:
        """As process 1 of a container, the agent also inherits every orphan."""
        by_pid = {rank.pid: rank for rank in self._ranks}
        while by_pid:
            pid, status = os.wait()
            if pid in by_pid:
                rank = by_pid.pop(pid)
                rank.await_last_words()
                self._post(self._on_exit, rank, status)

    def _on_hub_message(self, message: wire.Message) -> None:
        kind = message["type"]
        if kind == "welcome":
            self._attempt = message["attempt"]
            self._open_logs()
        elif kind == "go":
            self._tell_ranks("go", attempt=self._attempt)
        elif kind == "hold":
            self._tell_ranks("hold")
        elif kind == "stop_at":
            self._tell_ranks("stop_at", poll=message["poll"])
        elif kind == "dump":
            self._send_stacks()
        elif kind == "release":
            self._leaving, self._leave_at = True, time.monotonic() + message["seconds"]
            self._tell_ranks("release")
        elif kind == "abort":
            self._abort()

    def _open_logs(self) -> None:
        for rank in self._ranks:
            try:
                log = LogFile(RunFolder(self._briefing.run_dir).log(self._attempt, rank.rank))
            except OSError as error:
                problem = arrival.storage_error(self._briefing, "write to", self._briefing.run_dir, error)
                self._hub.send("failed", failure=problem.failure(self._worker))
                return
            rank.pump = output.Pump(rank.pipe, log, self._mask, functools.partial(self._show, rank.rank))
            rank.pump.start()
        self._hub.send("ready")

    def _show(self, rank: int, lines: list[str]) -> None:
        marked = [wire.RANK_PREFIX.format(rank) + line for line in lines]
        if rank < LIVE_RANKS and self._worker:
            self._hub.send("output", lines=marked)
        self._console.write(*marked)

    def _tell_ranks(self, kind: str, **fields: object) -> None:
        for rank in self._ranks:
            rank.link.send(kind, **fields)

    def _warn(self, text: str) -> None:
        self._hub.send("warning", text=self._mask.text(text))

    def _on_rank_message(self, rank: RankProcess, message: wire.Message) -> None:
        kind = message.pop("type")
        rank.settled |= kind in ("returned", "failed")
        if kind == "failed":
            self._report(rank, Failure(*message["failure"]))
            return
        self._hub.send(kind, rank=rank.rank, **message)
        if kind == "polls" and not rank.settled:
            rank.signal(signal.SIGTERM)  # only now, so that no rank acts on it before its count is taken

    def _report(self, rank: RankProcess, failure: Failure) -> None:
        if failure.kind == "exception" and "is killed by signal" in failure.summary and rank.ran_out_of_memory():
            failure = failure._replace(kind="memory", summary="lost a child process that ran out of memory")
        summary, detail = shorten(self._mask.text(failure.summary), 600), shorten(self._mask.text(failure.detail))
        self._hub.send("failed", failure=failure._replace(summary=summary, detail=detail))

    def _on_exit(self, rank: RankProcess, status: int) -> None:
        rank.alive = False
        if self._leaving or (rank.settled and not self._briefing.is_server(rank.rank)):
            return
        if rank.pump:
            rank.pump.finish(1.5)
        self._report(rank, rank.explain_exit(status))

    def _send_stacks(self) -> None:
        for rank in self._ranks:
            rank.signal(STACKS_SIGNAL)
        time.sleep(_STACKS_SECONDS)
        for rank in self._ranks:
            stacks = self._mask.text(rank.read_stacks())
            rank.note(f"Stacks at the stall_timeout:\n{stacks}")
            # The main thread comes last. Without its header, equal stacks are equal text.
            main_thread = stacks.strip().rpartition("\n\n")[2].partition("\n")[2]
            self._hub.send("stacks", rank=rank.rank, text=shorten(main_thread))

    def _on_hub_lost(self) -> None:
        if not self._leaving:
            self._lost_hub = Failure("lost", 0, None, f"stopped answering worker {self._worker}")
            self._abort()

    def _abort(self) -> None:
        self._leaving, self._leave_at = True, math.inf
        for rank in self._ranks:
            rank.signal(signal.SIGKILL)

    def _leave(self) -> None:
        for rank in self._ranks:
            if rank.pump:
                rank.pump.finish(_SAVE_LOGS_SECONDS)
        self._hub.send("finished")
