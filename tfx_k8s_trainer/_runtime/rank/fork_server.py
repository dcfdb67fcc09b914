"""Imports a rank's libraries once, and forks a fresh rank whenever the agent asks for one.

It never runs the user's code. If the libraries leave it unfit to fork, it becomes the rank itself.
"""

from __future__ import annotations

import atexit
import faulthandler
import gc
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from typing import NoReturn

from tfx_k8s_trainer import _debug, _frameworks
from tfx_k8s_trainer._protocol import codec, messages, wire
from tfx_k8s_trainer._protocol import job_spec as job_specs
from tfx_k8s_trainer._runtime.rank import container_setup, keras_choice, rank
from tfx_k8s_trainer._runtime.shared import processes

STACKS_SIGNAL = signal.SIGUSR2
_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/accel", "/dev/vfio", "/dev/dxg")


def serve(job_spec: job_specs.JobSpec, archive: str, control: socket.socket, may_fork: bool) -> NoReturn:
    del sys.argv[1:]  # the user's module may parse it
    os.setpgid(0, 0)
    control.set_inheritable(False)
    atexit.register(rank.last_exit_handler)
    if job_spec.task.keeps_keras_3:
        keras_choice.keep_keras_3()
    _ForkServer(job_spec, archive, control, may_fork).serve()


class _ForkServer:
    def __init__(self, job_spec: job_specs.JobSpec, archive: str, control: socket.socket, may_fork: bool) -> None:
        self._job_spec, self._archive, self._control, self._may_fork = job_spec, archive, control, may_fork
        self._framework = _frameworks.load(job_spec.framework)
        self._imports = list(job_spec.task.imports)
        self._done = 0
        self._variables_read: set[str] = set()
        self._files: rank.Files | None = None

    def serve(self) -> NoReturn:
        while True:
            request, link, connection = self._await_request()
            files = self._files = self._files or self._settle_in(dict(request.variables))
            fit = self._import_libraries(request.safe_imports, files)
            read, safe_imports = tuple(self._variables_read), None if fit else self._done
            if not fit and self._framework.starts_first and self._framework.has_started():
                link.send(messages.Forked(None, read, safe_imports))
                os._exit(0)
            if not fit or self._fork():
                self._control.close()
                link.send(messages.Forked(os.getpid(), read, safe_imports))
                rank.Rank(self._job_spec, self._framework, link, connection, files).run()
            connection.close()
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), 1)
                os.dup2(nowhere.fileno(), 2)

    def _await_request(self) -> tuple[messages.Prepare, wire.Link, socket.socket]:
        data, descriptors, _, _ = socket.recv_fds(self._control, 1 << 16, 2)
        while data and not data.endswith(b"\n") and (more := self._control.recv(1 << 16)):
            data += more
        if not data.endswith(b"\n"):
            os._exit(0)  # the agent has gone
        connection = socket.socket(fileno=descriptors[0])
        connection.set_inheritable(False)
        os.dup2(descriptors[1], 1)
        os.dup2(descriptors[1], 2)
        os.close(descriptors[1])
        link = wire.Link(connection)
        _debug.redirect(lambda text: link.send(messages.Output((text,))))
        return codec.decode_as(messages.Prepare, data), link, connection

    def _settle_in(self, variables: dict[str, str]) -> rank.Files:
        os.environ.update(variables)
        files = rank.Files.of(os.environ)
        faulthandler.enable()
        faulthandler.register(STACKS_SIGNAL, os.open(files.stacks, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600))
        installed = [os.path.join(os.environ[job_specs.SCRATCH_VARIABLE], "packages")] * bool(self._job_spec.packages)
        sys.path[1:1] = [files.project, *installed]
        for folder in installed:
            os.environ["PATH"] = os.pathsep.join([f"{folder}/bin", os.environ.get("PATH", os.defpath)])
        sys.path += [files.beside, *(entry for entry in self._job_spec.search_path if entry not in sys.path)]
        if not self._job_spec.local:
            container_setup.settle(os.path.join(os.path.dirname(files.project), job_specs.WORKING))
        inherited = os.environ.get("PYTHONPATH")
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [self._archive, files.project, *installed, inherited]))
        return files

    def _import_libraries(self, safe_imports: int | None, files: rank.Files) -> bool:
        """Returns whether this process can still be forked. If not, `_done` imports were harmless."""
        self._imports = list(dict.fromkeys([*self._imports, *_late_imports(files)]))
        wanted, plain = self._imports[:safe_imports], type(os.environ)
        if self._done >= len(wanted):
            return self._may_fork
        # Libraries live as long as the process. Searching them for garbage only slows the import, and the exit.
        gc.disable()
        os.environ.__class__ = _noting_reads(self._variables_read)
        try:
            for statement in wanted[self._done :]:
                known = len(sys.modules)
                with _debug.swallowed(Exception, SystemExit):  # it comes back when the user's code imports the same
                    exec(statement, {})
                if len(sys.modules) != known and not self._is_fit_to_fork():
                    _debug.note(f"Ranks start cold from `{statement}` on: it starts a thread, a runtime or a device.")
                    return False
                self._done += 1
        finally:
            os.environ.__class__ = plain
            gc.freeze()
            gc.enable()
        return self._may_fork

    def _is_fit_to_fork(self) -> bool:
        has_device = any(path.startswith(_DEVICES) for path in processes.open_paths(os.getpid()))
        return threading.active_count() == 1 and not has_device and not self._framework.has_started()

    def _fork(self) -> bool:
        """True in the rank. It is forked twice, so that the agent adopts it and learns how it ends."""
        if between := os.fork():
            os.waitpid(between, 0)
            return False
        between = os.getpid()
        if os.fork():
            os._exit(0)
        os.setpgid(0, 0)
        while os.getppid() == between:
            os.sched_yield()
        if "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed()
        self._framework.after_fork()
        return True


def _late_imports(files: rank.Files) -> Iterator[str]:
    """What the last rank imported by itself."""
    if os.path.exists(files.late_imports):
        with open(files.late_imports) as names:
            yield from (f"import {name.strip()}" for name in names if name.endswith("\n"))


def _noting_reads(names: set[str]) -> type:
    """A library that reads RANK as it is imported would keep that value through a resize."""

    listed: list[str] = []  # to take all, in the order of a listing, is to make a copy and not to ask for one

    class Environment(os._Environ):  # type: ignore[type-arg]
        def __iter__(self) -> Iterator[str]:
            listed[:] = reversed(every := list(super().__iter__()))
            return iter(every)

        def __getitem__(self, name: str) -> str:
            if listed[-1:] == [name]:
                listed.pop()
            elif isinstance(name, str):
                names.add(name)
            return str(super().__getitem__(name))

    return Environment
