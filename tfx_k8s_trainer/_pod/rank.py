"""One training process."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import json
import os
import signal
import socket
import sys
import threading
import time
import traceback

from tfx_k8s_trainer import _frameworks
from tfx_k8s_trainer._pod import briefing as briefings
from tfx_k8s_trainer._pod import devices, failure, fn_args, wire
from tfx_k8s_trainer._pod.failure import Failure, SetupError
from tfx_k8s_trainer._pod.layout import RunFolder, Ticket
from tfx_k8s_trainer._pod.rank_process import STACKS_SIGNAL, stacks_file
from tfx_k8s_trainer._pod.user_code import UserCode
from tfx_k8s_trainer.worker import _context, _session

_POINTS_A_MESSAGE = 64


def main(archive: str, rank: int, link_descriptor: int, scratch: str) -> None:
    del sys.argv[1:]  # the user's module may parse it
    connection = socket.socket(fileno=link_descriptor)
    connection.set_inheritable(False)
    faulthandler.enable()
    faulthandler.register(STACKS_SIGNAL, os.open(stacks_file(scratch, rank), os.O_WRONLY | os.O_CREAT, 0o600))
    _Rank(briefings.load(os.path.dirname(archive)), rank, wire.Link(connection), scratch).run(archive)


class _Rank:
    def __init__(self, briefing: briefings.Briefing, rank: int, link: wire.Link, scratch: str) -> None:
        self._briefing, self._rank, self._link, self._scratch = briefing, rank, link, scratch
        self._worker = rank // briefing.ranks_per_worker
        self._framework = _frameworks.load(briefing.framework)
        self._code = UserCode(os.path.join(scratch, "code"), briefing.task)
        self._session = _session.Session()
        self._go, self._released = threading.Event(), threading.Event()
        self._sending_progress = threading.Lock()
        self._attempt = 0
        self._in_run_fn = False

    def run(self, archive: str) -> None:
        signal.signal(signal.SIGTERM, self._on_sigterm)
        os.register_at_fork(after_in_child=self._let_sigterm_kill)
        _session.activate(self._session)
        threading.Thread(target=self._keep_in_touch, name="tfx-k8s-trainer", daemon=True).start()
        pid = os.getpid()
        self._code.put_on_path(archive, self._briefing.search_path)
        self._publish_context()
        self._warm_up()
        self._go.wait()
        self._publish_context()
        try:
            self._train()
        except BaseException as error:
            if os.getpid() != pid:  # a forked child on its way out
                raise
            self._conclude("failed", failure=self._describe(error))
        else:
            self._conclude("returned")
        # Exiting would close our sockets, and the peers would fail with errors that hide the cause.
        self._released.wait()
        if self._briefing.is_server(self._rank):
            threading.Event().wait()  # the chief may need us as it shuts down; the agent ends us

    def _warm_up(self) -> None:
        """Libraries live as long as the process. Searching them for garbage only slows the import, and the exit."""
        gc.disable()
        self._framework.warm_up(self._code.import_dependencies)
        gc.freeze()
        gc.enable()

    def _publish_context(self) -> None:
        alone = self._briefing.num_ps > 0
        context = _context.Context(
            rank=self._rank,
            world_size=1 if alone and not self._rank else self._briefing.num_ranks,
            local_rank=self._rank % self._briefing.ranks_per_worker,
            attempt=self._attempt,
            checkpoint_dir=self._briefing.checkpoint_dir,
        )
        os.environ[_context.CONTEXT_VARIABLE] = json.dumps(context._asdict())

    def _train(self) -> None:
        briefing, folder = self._briefing, RunFolder(self._briefing.run_dir)
        self._framework.start(briefing, self._rank)
        before = dict(os.environ)
        run_fn = self._code.load()  # servers too, for the sake of custom operations
        for name, value in os.environ.items():
            if name.startswith(self._framework.read_on_start) and before.get(name) != value:
                text = f"The module sets {name} too late, as {briefing.framework} is already running. Put it in env."
                self._link.send("warning", text=text)
        self._check_accelerators()
        if briefing.is_server(self._rank):
            self._server = self._framework.serve()
            return
        model_dir = folder.model(Ticket(briefing.launch, self._attempt))
        if self._rank and not self._framework.shares_model_dir:
            model_dir = os.path.join(self._scratch, f"model-{self._rank}")
        arguments = fn_args.build(briefing.task, model_dir, folder.model_run)
        self._in_run_fn = True
        try:
            run_fn(arguments)
        finally:
            self._in_run_fn = False
        self._check_accelerators()  # run_fn itself may have been the first to import the framework
        missed = self._framework.missed_group() if self._rank == 0 and briefing.num_ranks > 1 else None
        if missed:
            text = f"run_fn never used {missed}, so its {briefing.num_ranks} ranks each trained alone."
            self._link.send("warning", text=text)

    def _check_accelerators(self) -> None:
        kind = devices.promised(self._briefing, self._worker, os.environ)
        if kind and self._framework.count_accelerators(kind) == 0:
            cure = f"Use a build of it that supports them. {devices.CPU_INSTEAD[kind]}"
            raise SetupError(f"was promised {kind.upper()}s, and {self._briefing.framework} sees none", cure)

    def _describe(self, error: BaseException) -> Failure:
        if isinstance(error, SetupError):
            return error.failure(self._worker, self._rank)
        frames = error.__traceback__
        while frames and frames.tb_next and _is_machinery(frames.tb_frame.f_globals.get("__name__", "")):
            frames = frames.tb_next
        detail = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
        with contextlib.suppress(OSError):
            os.write(2, detail.encode(errors="replace") + b"\n")
        if isinstance(error, SystemExit):
            summary = f"called sys.exit({error.code!r}) before run_fn returned"
            return Failure("exit", self._worker, self._rank, summary, detail[-100_000:], "Return from run_fn instead.")
        headline = "".join(traceback.format_exception_only(type(error), error)).strip()
        cure = self._framework.cure(detail)
        if isinstance(error, ModuleNotFoundError):
            cure = f"Install {error.name or 'it'} {'here' if self._briefing.local else 'in the image'}."
        lines = headline.splitlines()
        summary = f"raised {lines[-1] if isinstance(error, SyntaxError) else lines[0]}"[:100_000]
        detail = failure.shorten(detail, 200_000)  # the agent cuts it further, once secrets are masked
        return Failure("exception", self._worker, self._rank, summary, detail, cure, failure.blames_a_peer(headline))

    def _conclude(self, kind: str, **fields: object) -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        self._send_progress()
        self._link.send(kind, **fields)

    def _on_sigterm(self, *_: object) -> None:
        self._link.send("sigterm")

    def _let_sigterm_kill(self) -> None:
        """A pool ends its forked workers with SIGTERM, and that is no preemption."""
        if signal.getsignal(signal.SIGTERM) == self._on_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _keep_in_touch(self) -> None:
        interval = min(0.25 * max(1, self._briefing.num_ranks / 64), 5)
        sent_at = 0.0
        try:
            while True:
                for message in self._link.receive(interval):
                    self._obey(message)
                if time.monotonic() - sent_at >= interval:
                    sent_at = time.monotonic()
                    self._send_progress()
        except EOFError:
            os.killpg(0, signal.SIGKILL)  # the agent has died, and nothing may outlive it

    def _obey(self, message: wire.Message) -> None:
        kind = message["type"]
        if kind == "go":
            self._attempt = message["attempt"]
            self._go.set()
        elif kind == "hold":
            count = self._session.hold()
            handles_it = self._framework.hears_sigterm or signal.getsignal(signal.SIGTERM) != self._on_sigterm
            self._link.send("polls", count=count, listening=self._in_run_fn and (count > 0 or handles_it))
        elif kind == "stop_at":
            self._session.stop_at(message["poll"])
        elif kind == "release":
            self._released.set()

    def _send_progress(self) -> None:
        with self._sending_progress:
            progress = self._session.take_progress()
            if progress:
                points = progress["points"]
                progress["points"] = points[::-1][:: len(points) // _POINTS_A_MESSAGE + 1][::-1]
                self._link.send("progress", **progress)


def _is_machinery(module: str) -> bool:
    return module.startswith(("tfx_k8s_trainer._pod", "importlib"))
