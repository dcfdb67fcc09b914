"""The first process of a worker. It outlives attempts and hubs, and speaks to the hub for its ranks."""

from __future__ import annotations

import functools
import os
import queue
import signal
import threading
import time
from collections.abc import Callable

from tfx_k8s_trainer import _debug
from tfx_k8s_trainer._protocol import messages, timeouts, wire
from tfx_k8s_trainer._protocol.causes import Failure
from tfx_k8s_trainer._protocol.folder import RunFolder
from tfx_k8s_trainer._protocol.job_spec import Briefing
from tfx_k8s_trainer._protocol.logfile import LogFile
from tfx_k8s_trainer._runtime.agent import cleanup, environment, output
from tfx_k8s_trainer._runtime.agent.fork_server_pool import Nursery
from tfx_k8s_trainer._runtime.agent.rank_process import Parent, RankProcess
from tfx_k8s_trainer._runtime.agent.trial_runner import Solo
from tfx_k8s_trainer._runtime.agent.worker_group import Crew
from tfx_k8s_trainer._runtime.shared import bootstrap, processes
from tfx_k8s_trainer._runtime.shared.console import Console

LIVE_RANKS = 16  # the output of higher ranks is only in their log files and their own pod's log


class Agent:
    """Other threads and the signal handlers only post work; the main thread does it, in order."""

    def __init__(
        self, briefing: Briefing, worker: int, console: Console, parents: list[Parent], spawn: Callable[[], Parent]
    ) -> None:
        self._briefing, self._worker, self._console = briefing, worker, console
        self._work: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._mask = output.Mask(os.environ, briefing.secret_variables)
        self._nursery = Nursery(parents, spawn, self._listen_to_rank)
        self._hub: wire.Link | None = None
        self._crew: Crew | None = None
        obey = functools.partial(self._post, self._obey)
        self._solo = Solo(briefing, worker, obey, self._tell_hub) if briefing.task.is_solo else None
        self._log_file = functools.lru_cache(briefing.ranks_per_worker)(LogFile)  # the rounds of an attempt share one
        self._between_attempts = threading.Event()
        self._between_attempts.set()
        self._is_warm = False
        self._shared_memory = cleanup.SharedMemory(briefing)
        self._gpus: list[str] | None = None
        self._warnings: list[str] = []
        self._farewell: messages.Dismiss | None = None
        _debug.redirect(self._show_debug)

    def prepare(self, gpus: list[str] | None, warnings: list[str]) -> None:
        """The ranks import their libraries while the group gathers."""
        self._gpus, self._warnings = gpus, warnings
        self._prepare_ranks(messages.Start(self._briefing.membership(0, (self._worker,) if self._solo else None), ""))

    def run(self) -> Failure | None:
        """Returns None when the run is over, or else why another pod must take this one's place."""
        signal.signal(signal.SIGTERM, lambda *_: self._post(self._on_sigterm))
        signal.signal(signal.SIGCHLD, lambda *_: self._post(self._reap))
        _debug.start_thread(self._keep_connected, self._on_internal_error)
        while self._crew or not self._farewell:
            is_ending = self._crew and self._crew.state != "running"
            try:
                self._work.get(timeout=0.02 if is_ending else 0.5)()
            except queue.Empty:
                self._reap()
            if self._crew and self._work.empty():
                self._tend(self._crew)
            if self._solo:
                self._solo.hear(messages.Ping(printed=bool(self._crew and self._crew.take_printed())), time.monotonic())
        return self._farewell.failure

    def end_children(self) -> None:
        for pid in (*self._nursery.idle_parents, *processes.descendants(os.getpid())):
            processes.kill(pid)
        for rank in self._nursery.ranks.values():
            rank.kill()

    def _post(self, function: Callable[..., None], *arguments: object) -> None:
        self._work.put(functools.partial(function, *arguments))

    def _send(self, message: object) -> None:
        if self._solo:
            self._solo.hear(message, time.monotonic())
        else:
            self._tell_hub(message)

    def _tell_hub(self, message: object) -> None:
        if isinstance(message, (messages.Warn, messages.Notice)):
            message = message._replace(text=self._mask.text(message.text))
        if hub := self._hub:
            hub.send(message)

    def _pump(self, attempt: int, rank: int, pipe: int) -> output.Pump:
        rank = self._solo.ranks[rank] if self._solo else rank
        log = self._log_file(RunFolder(self._briefing.run_dir).log(attempt, rank))
        return output.Pump(pipe, log, self._mask, functools.partial(self._show, rank))

    def _show(self, rank: int, lines: list[str]) -> None:
        marked = tuple(wire.RANK_PREFIX.format(rank) + line for line in lines)
        if rank < LIVE_RANKS and self._worker:
            self._tell_hub(messages.Output(marked))
        self._console.write(*marked)

    def _show_debug(self, text: str) -> None:
        lines = tuple(
            f"{wire.DEBUG_PREFIX}worker {self._worker}: {line}" for line in self._mask.text(text).splitlines()
        )
        self._console.write(*lines)
        if self._worker:
            self._post(self._tell_hub, messages.Output(lines))

    def _on_internal_error(self, error: Exception) -> None:
        def fail() -> None:
            raise error

        self._post(fail)

    def _keep_connected(self) -> None:
        while self._between_attempts.wait():
            joined = bootstrap.join(self._briefing, self._worker, self._console.write)
            if joined is None:
                self._post(self._on_hub_message, messages.Dismiss())
                return
            link, first = joined
            self._post(self._on_joined, link)
            self._listen_to_hub(link, first)
            link.close()
            told = threading.Event()
            self._post(self._on_hub_lost, told)
            told.wait()

    def _listen_to_hub(self, link: wire.Link, received: list[object]) -> None:
        heard_at = pinged_at = time.monotonic()
        with _debug.swallowed(EOFError):
            while (now := time.monotonic()) - heard_at <= timeouts.AGENT_SILENCE or received:
                heard_at = now if received else heard_at
                for message in received:
                    if not isinstance(message, messages.Ping):
                        self._post(self._on_hub_message, message)
                if now - pinged_at >= timeouts.PING / 2:
                    pinged_at, crew = now, None if self._solo else self._crew
                    link.send(messages.Ping(printed=bool(crew and crew.take_printed())))
                received = link.receive(timeouts.PING / 2)

    def _on_joined(self, link: wire.Link) -> None:
        self._hub = link
        for text in self._warnings:
            self._send(messages.Warn(text))
        if self._is_warm:
            self._send(messages.Warm())
        if self._farewell:
            self._send(messages.Signalled(leaving=True))

    def _on_hub_lost(self, told: threading.Event) -> None:
        self._hub = None
        if self._solo:
            self._solo.lose_hub()
        elif self._crew:
            self._crew.abort()
        told.set()

    def _on_hub_message(self, message: object) -> None:
        if self._solo:
            self._solo.obey(message, time.monotonic())
        elif isinstance(message, messages.Start):
            self._between_attempts.clear()
        if not self._solo or isinstance(message, messages.Dismiss):
            self._obey(message)

    def _obey(self, message: object) -> None:
        if isinstance(message, messages.Start):
            cleanup.refresh_checkpoints(self._briefing)
            self._crew = Crew(self._briefing, self._worker, message, self._nursery, self._mask, self._send)
            self._crew.start(self._variables(message), functools.partial(self._pump, message.membership.attempt))
        elif isinstance(message, messages.Dismiss):
            self._farewell = message
            if self._crew:
                self._crew.abort()
        elif self._crew:
            self._crew.obey(message)

    def _on_sigterm(self) -> None:
        self._farewell = self._farewell or messages.Dismiss(Failure("preempted", "received SIGTERM", self._worker))
        self._send(messages.Signalled(leaving=True))

    def _variables(self, start: messages.Start) -> list[dict[str, str]]:
        ranks = start.membership.ranks_of(self._worker)
        return [environment.for_rank(self._briefing, start, rank, os.environ, self._gpus) for rank in ranks]

    def _prepare_ranks(self, likely: messages.Start) -> None:
        for slot, variables in enumerate(self._variables(likely)):
            self._nursery.prepare(slot, variables)

    def _listen_to_rank(self, rank: RankProcess) -> None:
        rank.listen(functools.partial(self._post, self._on_rank_message), self._on_internal_error)

    def _on_rank_message(self, rank: RankProcess, message: object) -> None:
        slot = next((slot for slot, known in self._nursery.ranks.items() if known is rank), None)
        if slot is None:
            return
        if message is None:
            if rank.state == "importing":  # a fork that died at birth is known by no id, so its parent stands in
                rank.signal(signal.SIGKILL)
            self._reap()
        elif isinstance(message, messages.Output):
            self._show_debug("\n".join(message.lines))
        elif isinstance(message, messages.Forked):
            self._on_fork(slot, message)
        elif self._crew:
            self._crew.hear(rank, message)

    def _on_fork(self, slot: int, news: messages.Forked) -> None:
        if self._nursery.ranks[slot].was_killed:  # too late: the attempt is being aborted, and so is this process
            return
        self._nursery.note_fork(slot, news)
        if self._crew:
            self._crew.advance(slot)
        if not self._is_warm and all(rank.state != "importing" for rank in self._nursery.ranks.values()):
            self._is_warm = True
            self._send(messages.Warm())

    def _reap(self) -> None:
        for pid, code in self._nursery.reap().items():
            for rank in self._nursery.ranks.values():
                if pid == rank.pid or rank.state == "importing":  # it may have died before we learnt its id
                    rank.await_last_words()
            self._post(self._on_exit, pid, code)

    def _on_exit(self, pid: int, code: int) -> None:
        rank = next((rank for rank in self._nursery.ranks.values() if rank.pid == pid and not rank.is_gone), None)
        if rank:
            rank.exit_code = code
        if self._crew and rank:
            self._crew.on_exit(rank)
        elif self._crew:
            self._crew.on_orphan_exit(pid, code)

    def _tend(self, crew: Crew) -> None:
        crew.tick()
        if crew.state == "stuck":
            summary = f"has a process that was killed {timeouts.KILL:g} s ago and does not end"
            self._farewell, self._crew = messages.Dismiss(Failure("bad_node", summary, self._worker)), None
        elif crew.state == "idle":
            has_returned = all(rank.state in ("settled", "done") for rank in self._nursery.ranks.values())
            self._crew = None
            self._nursery.clear()
            self._shared_memory.clear()
            self._send(messages.Idle())
            self._between_attempts.set()
            if not has_returned and not self._farewell:
                self._prepare_ranks(messages.Start(crew.members, crew.output_dir))
