"""The real hub against simulated agents over loopback, which talk as much as real ones that report at every step."""

import asyncio
import json
import multiprocessing
import os
import random
import resource
import socket
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.synchronize import Event
from pathlib import Path

import psutil

from benchmarks.harness import without_executor
from benchmarks.harness.session import Figures, Session
from benchmarks.harness.tables import Target, compared, comparison
from tfx_k8s_trainer._pod import wire
from tfx_k8s_trainer._pod.briefing import LISTENER_VARIABLE, Briefing, Task
from tfx_k8s_trainer._pod.console import Console
from tfx_k8s_trainer._pod.hub import Hub

_STEPS_A_SECOND = 10


def measure(session: Session) -> Iterator[str]:
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 65536), hard_limit))
    small, large = (_run(size, seconds=1 if session.smoke else 10) for size in (100, 1000))
    linear = ("Processor time in all, s", "Peak memory, MB")
    rows = (
        compared(key, [large[key]], [small[key]], Target("at most", 10) if key in linear else None) for key in small
    )
    yield comparison("100 agents", *rows, ours="1,000 agents")


def _run(size: int, seconds: float) -> Figures:
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as listener:
        task = Task("", "", {}, "null", [])
        briefing = without_executor.prepare(Path(folder), task, size, listener.getsockname()[1])
        listening = context.Event()
        process = context.Process(target=_serve, args=(briefing, listener, listening), daemon=True)
        process.start()
        try:
            if not listening.wait(60):
                raise TimeoutError("The hub did not start.")
            figures = asyncio.run(asyncio.wait_for(_play(briefing, psutil.Process(process.pid), seconds), 180))
            without_executor.check_success(briefing)
        finally:
            process.kill()
    return figures


def _serve(briefing: Briefing, listener: socket.socket, listening: Event) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.environ[LISTENER_VARIABLE] = str(listener.detach())
    Hub(briefing, without_executor.TICKET, Console()).start()
    listening.set()
    time.sleep(200)  # the process must be there to be measured


async def _play(briefing: Briefing, hub: psutil.Process, seconds: float) -> Figures:
    def processor_time() -> float:
        return float(sum(hub.cpu_times()[:2]))

    agents = [_Agent(briefing, worker) for worker in range(len(briefing.hosts))]
    at_rest, idle_bytes, started = processor_time(), hub.memory_info().rss, time.monotonic()
    await asyncio.gather(*(agent.join() for agent in agents))
    before_training, gathered = processor_time(), time.monotonic()
    await asyncio.gather(*(agent.train(seconds) for agent in agents))
    after_training, trained, threads = processor_time(), time.monotonic(), hub.num_threads()
    await asyncio.gather(*(agent.leave() for agent in agents))
    peak_bytes = int(Path(f"/proc/{hub.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return {
        "Until all may start, s": gathered - started,
        "From the end of training until all have left, s": time.monotonic() - trained,
        "Per cent of a core while training": 100 * (after_training - before_training) / (trained - gathered),
        "Processor time in all, s": processor_time() - at_rest,
        "Peak memory, MB": peak_bytes / 1e6,
        "Of which gained since the first agent, MB": (peak_bytes - idle_bytes) / 1e6,
        "Threads": threads,
        "Connections made, when all dial at once": len(agents) + sum(agent.redials for agent in agents),
    }


class _Agent:
    def __init__(self, briefing: Briefing, worker: int) -> None:
        self._briefing, self._worker = briefing, worker
        self.redials = 0

    async def join(self) -> None:
        while not await self._introduce():
            self.redials += 1
            await asyncio.sleep(min(0.05 * (1 + len(self._briefing.hosts) / 16), 2))  # as an agent does
        self._send("ready")
        await self._expect("go")

    async def train(self, seconds: float) -> None:
        interval = min(0.25 * max(1, self._briefing.num_ranks / 64), 5)  # as a rank chooses it
        await asyncio.gather(self._repeat(seconds, wire.PING_SECONDS / 2), self._repeat(seconds, interval, report=True))

    async def leave(self) -> None:
        self._send("returned", rank=self._worker)
        await self._expect("release")
        self._send("finished")
        await self._reader.read()
        self._writer.close()

    async def _introduce(self) -> bool:
        self._reader, self._writer = await asyncio.open_connection("127.0.0.1", self._briefing.hub_port)
        self._send("hello", token=self._briefing.token, worker=self._worker)
        try:
            await self._expect("welcome")
        except (EOFError, ConnectionError):  # the hub keeps only so many connections that have not spoken yet
            self._writer.close()
            return False
        return True

    async def _repeat(self, seconds: float, interval: float, report: bool = False) -> None:
        started, due, step = time.monotonic(), random.uniform(0, interval), 0
        while due < seconds:
            await asyncio.sleep(started + due - time.monotonic())
            if report:
                metrics = {"loss": random.random(), "accuracy": random.random()}
                points = [(step + offset, metrics) for offset in range(int(interval * _STEPS_A_SECOND))]
                step += len(points)
                facts = {"step": step, "seconds_per_step": 1 / _STEPS_A_SECOND, "metrics": metrics, "points": points}
                self._send("progress", rank=self._worker, **facts)
            else:
                self._send("ping", printed=True)
            due += interval

    def _send(self, kind: str, **fields: object) -> None:
        self._writer.write(wire.encode(kind, **fields))

    async def _expect(self, kind: str) -> None:
        while (heard := json.loads(await self._reader.readuntil())["type"]) != kind:
            if heard != "ping":
                raise RuntimeError(f"Worker {self._worker} expected {kind!r} from the hub, and got {heard!r}.")
