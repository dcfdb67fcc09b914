"""`Sandbox`, in which the stores and their clients run, and `Machine`, which starts processes in such namespaces."""

import contextlib
import ctypes
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Generic, TypeVar

import cloudpickle
import psutil

from dev.environment.tools import CHECKOUT

T = TypeVar("T")

# Process 1 reaps orphans, and ends when its input closes, which happens however its owner ends.
# /dev/fuse is opened to all users, as on most machines, since a mount may be served by one who is not root.
_INIT = """
set -e
ip link set lo up
mount -t tmpfs tmpfs "$0"
mknod --mode=666 "$0/fuse" c 10 229
mount --bind "$0/fuse" /dev/fuse
echo ready
exec env --ignore-signal=CHLD cat
"""
# Google's and Amazon's libraries otherwise ask the cloud metadata address for credentials.
_NO_METADATA = {"NO_GCE_CHECK": "true", "AWS_EC2_METADATA_DISABLED": "true"}


class Machine:
    """The network, mounts and processes of a process 1, such as a sandbox's or a cluster node's."""

    def __init__(self, init_pid: int) -> None:
        self._init_pid = init_pid
        self._children: list[subprocess.Popen[Any]] = []
        self.server_pids: set[int] = set()
        self.env: dict[str, str] = dict(_NO_METADATA)  # added to the environment of every process

    def popen(
        self, argv: Sequence[str | Path], env: Mapping[str, str] | None = None, **options: Any
    ) -> subprocess.Popen[Any]:
        """Starts a process there. It is our own child, so signals reach it."""
        command = ["nsenter", f"--target={self._init_pid}", "--net", "--mount", "env", f"--chdir={CHECKOUT}", *argv]

        def start() -> subprocess.Popen[Any]:
            # nsenter would fork to enter this namespace, and pass on no signal.
            with open(f"/proc/{self._init_pid}/ns/pid") as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):  # os.setns needs Python 3.12.
                    raise OSError(ctypes.get_errno(), "setns failed")
            return subprocess.Popen(command, env={**os.environ, **self.env, **(env or {})}, **options)

        with ThreadPoolExecutor(1) as thread:  # The change of namespace ends with the thread.
            child = thread.submit(start).result()
        self._children.append(child)
        return child

    def run(self, *argv: str | Path) -> str:
        """Runs a command there, and returns what it printed."""
        child = self.popen(argv, stdout=subprocess.PIPE, text=True)
        printed, _ = child.communicate(timeout=120)
        if child.returncode:
            raise subprocess.CalledProcessError(child.returncode, argv)
        return str(printed)

    def has_mount(self, path: Path) -> bool:
        """Asks the kernel's table, since the mount itself may never answer."""
        table = Path(f"/proc/{self._init_pid}/mountinfo").read_text()
        return any(line.split()[4] == str(path) for line in table.splitlines())

    def listens(self, port: int) -> bool:
        rows = [line.split() for line in Path(f"/proc/{self._init_pid}/net/tcp").read_text().splitlines()]
        return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in rows)


class Sandbox(Machine):
    """Its network has only loopback. Its mounts are seen by no process outside, and `folder` by all."""

    def __init__(self, init_pid: int, folder: Path) -> None:
        super().__init__(init_pid)
        self.folder = folder
        temporary = folder / "tmp"  # Local runs are listed there by process ids, which differ from those outside.
        temporary.mkdir()
        temporary.chmod(0o1777)
        self.env["TMPDIR"] = str(temporary)
        self.env["PYTHONPATH"] = str(CHECKOUT)

    @classmethod
    @contextlib.contextmanager
    def temporary(cls, network_of: int | None = None) -> Iterator["Sandbox"]:
        """With `network_of` it shares the network of that process, such as the test cluster's keeper."""
        network = ["nsenter", f"--target={network_of}", "--net"] if network_of else ["unshare", "--net"]
        namespaces = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        with tempfile.TemporaryDirectory(prefix="box-") as name:
            folder = Path(name).resolve()
            folder.chmod(0o755)
            (folder / "dev").mkdir()
            command = [*network, *namespaces, "sh", "-c", _INIT, str(folder / "dev")]
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            with subprocess.Popen(command, start_new_session=True, **pipes) as holder:
                first_line = holder.stdout.readline() if holder.stdout else b""
                if first_line != b"ready\n":
                    raise RuntimeError(f"The sandbox did not start: {first_line.decode()}")
                (init,) = psutil.Process(holder.pid).children()
                sandbox = cls(init.pid, folder)
                try:
                    yield sandbox
                finally:
                    sandbox._end()

    def start(self, function: Callable[..., T], *arguments: Any, **named: Any) -> "Call[T]":
        """Calls the function in a new Python process there. A nested function travels by value, another by name."""
        file = Path(tempfile.mkdtemp(prefix="call-", dir=self.folder)) / "call.pickle"
        file.write_bytes(cloudpickle.dumps((function, arguments, named)))
        file.with_name("outcome.pickle").touch()
        return Call(self.popen([sys.executable, "-m", __name__, file]), file.with_name("outcome.pickle"))

    def call(self, function: Callable[..., T], *arguments: Any, **named: Any) -> T:
        return self.start(function, *arguments, **named).result()

    def clients(self) -> list[psutil.Process]:
        """The live processes, except for the servers of stores."""
        ours = os.readlink(f"/proc/{self._init_pid}/ns/pid")
        found = []
        for pid in set(psutil.pids()) - self.server_pids - {self._init_pid}:
            with contextlib.suppress(OSError, psutil.Error):
                process = psutil.Process(pid)
                if os.readlink(f"/proc/{pid}/ns/pid") == ours and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def _end(self) -> None:
        """The kernel kills all other processes with process 1. That frees those that wait on a frozen mount."""
        os.kill(self._init_pid, signal.SIGKILL)
        for child in self._children:
            child.wait()  # Process 1 does not end before these are reaped.


class Call(Generic[T]):
    """A function that runs in a sandbox."""

    def __init__(self, process: subprocess.Popen[Any], outcome_file: Path) -> None:
        self.process = process
        self._outcome_file = outcome_file

    def result(self, timeout: float = 600) -> T:
        """Waits for the process to end. Returns what the function returned, or raises what it raised."""
        status = self.process.wait(timeout)
        if not (outcome := self._outcome_file.read_bytes()):
            raise subprocess.CalledProcessError(status, self.process.args)
        value: T
        value, error = pickle.loads(outcome)
        if error is not None:
            raise error
        return value


def _answer(file: Path) -> None:
    function, arguments, named = pickle.loads(file.read_bytes())
    with file.with_name("outcome.pickle").open("wb") as outcome:  # Opened first: the function may change its user.
        try:
            outcome.write(cloudpickle.dumps((function(*arguments, **named), None)))
        except Exception as error:
            traceback.print_exc()
            outcome.write(cloudpickle.dumps((None, error)))


if __name__ == "__main__":
    _answer(Path(sys.argv[1]))
