"""Mounts that stand in for a network file system and for a mounted bucket, and the ways in which they fail."""

import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

import psutil

from dev.cluster.waiting import wait_for
from dev.stores import programs
from dev.stores.buckets import BUCKET, Gcs
from dev.stores.sandbox import Machine, Sandbox

NOBODY = 65534


class Mount:
    """A FUSE mount, which only the processes of its machine see."""

    def __init__(self, machine: Machine, path: Path, command: Sequence[str | Path]) -> None:
        self.path = path
        self.root = str(path)
        self._machine = machine
        self._command = command
        path.mkdir(exist_ok=True)
        self.mount()

    def mount(self) -> None:
        """Also after `vanish`, or over a mount that is disconnected. Files that were open stay broken."""
        if self._machine.has_mount(self.path):
            self.vanish()
        self._server = self._machine.popen(self._command, stdout=subprocess.DEVNULL)
        self._machine.server_pids.add(self._server.pid)
        wait_for(lambda: self._machine.has_mount(self.path) or self._server.poll() is not None, f"{self.path}")
        if self._server.returncode is not None:
            raise subprocess.CalledProcessError(self._server.returncode, self._command)

    def freeze(self) -> None:
        """Every call now waits, and only SIGKILL interrupts it, as on a hard NFS mount whose server is away."""
        server = psutil.Process(self._server.pid)
        # A call that the server has begun to answer could not even be killed.
        wait_for(lambda: server.status() == psutil.STATUS_SLEEPING, "the mount to be idle")
        server.suspend()
        wait_for(lambda: server.status() == psutil.STATUS_STOPPED, "the mount to freeze")

    def thaw(self) -> None:
        self._server.send_signal(signal.SIGCONT)

    def disconnect(self) -> None:
        """Every call now fails with ENOTCONN."""
        self._server.kill()
        self._server.wait()

    def vanish(self) -> None:
        """Unmounts. The path is now an empty local folder, and open files fail."""
        if self._machine.has_mount(self.path):
            self._machine.run("umount", "--lazy", "--no-canonicalize", self.path)
        self.disconnect()


def network_mount(
    machine: Machine,
    export: Path,
    path: Path,
    *,
    cache_seconds: float = 0,
    squash_root: bool = False,
    groups: Sequence[int] = (),
) -> Mount:
    """bindfs, as one client of the folder `export`. Several clients of one export each have their own caches.

    Args:
        cache_seconds: How long it remembers attributes, names, and that a name was missing.
        squash_root: For a client whose processes are root. The export sees them as nobody, also in `groups`.
    """
    if not export.exists():
        export.mkdir()
        export.chmod(0o777)
    caches = ",".join(f"{kind}_timeout={cache_seconds}" for kind in ("attr", "entry", "negative"))
    command: list[str | Path] = ["bindfs", "-f", "-o", f"nonempty,{caches}" if _is_fuse_2() else caches, export, path]
    if squash_root:
        membership = f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups"
        may_mount = ["--inh-caps=+sys_admin", "--ambient-caps=+sys_admin"]
        command = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", membership, *may_mount, *command]
    return Mount(machine, path, command)


def bucket_mount(sandbox: Sandbox, gcs: Gcs, path: Path, *, caches: bool = True) -> Mount:
    """Cloud Storage FUSE, with its default caches or, as the manual advises, none.

    It takes only a sandbox, since it must have no route out.
    """
    # Without the first three it asks the cloud metadata address for the machine's type and for credentials.
    options = ["--disable-autoconfig", "--machine-type=none", "--anonymous-access", "--enable-hns=false"]
    options += [f"--custom-endpoint={gcs.plain_address}/storage/v1/", "--foreground"]
    options += ["--implicit-dirs", "--rename-dir-limit=200000"]
    if not caches:
        options += ["--metadata-cache-ttl-secs=0", "--metadata-cache-negative-ttl-secs=0"]
    return Mount(sandbox, path, ["env", "-u", "STORAGE_EMULATOR_HOST", programs.GCSFUSE, *options, BUCKET, path])


def _is_fuse_2() -> bool:
    """That version, which Debian 12's bindfs has, must be told to mount over files."""
    return b"version 2" in subprocess.run(["bindfs", "--fuse-version"], capture_output=True, check=True).stdout
