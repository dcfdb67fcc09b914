"""python -m dev.cluster.keeper STATE [OWNER]: runs one cluster until SIGTERM, or until process OWNER has ended.

The keeper moves into a new network namespace, which is the cluster's network. Every server is its child and dies
with it. It has a session of its own, so it outlives a killed owner for long enough to clean up.
"""

import contextlib
import fcntl
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil

from dev.cluster import cgroups, control_plane, credentials, images, programs, relay
from dev.cluster.layout import CONTROL_ADDRESS, NODES, Node, State
from dev.cluster.programs import run
from dev.cluster.waiting import wait_for

_API = "api"


class Keeper:
    def __init__(self, state: State) -> None:
        self._state = state
        self._servers: dict[str, subprocess.Popen[bytes]] = {}
        self._cgroup_prefix = f"test-cluster-{uuid.uuid4().hex[:8]}"
        self._port = 0
        self._api_returns_at = 0.0
        self._api_clients_started = False

    def set_up(self) -> None:
        state = self._state
        state.cgroups.write_text("\n".join(str(group) for node in NODES for group in self._cgroups_of(node)))
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self._port = listener.getsockname()[1]
        programs.unshare(programs.NEW_NETWORK_NAMESPACE)
        _build_network(self._port)
        relay.start(listener)
        credentials.write(state, self._port)
        self._start("etcd", control_plane.etcd(state))
        self._reconcile_api()
        images.write(state)

    def reconcile(self) -> None:
        """Makes what runs match the switches in the state folder."""
        for name, server in self._servers.items():
            if server.poll() is not None:
                raise RuntimeError(f"{name} ended with status {server.returncode}")
        self._reconcile_api()
        if not self._api_clients_started:
            if subprocess.run(["kubectl", "get", "--raw=/readyz"], capture_output=True, check=False).returncode:
                return
            for name, argv in control_plane.api_clients(self._state).items():
                self._start(name, argv)
            self._api_clients_started = True
        for node in NODES:
            off = self._state.off_switch(node.name).exists()
            if off and node.name in self._servers:
                self._power_off(node)
            elif not off and node.name not in self._servers:
                self._power_on(node)

    def tear_down(self) -> None:
        for name in list(self._servers):
            self._stop(name)
        if self._api_clients_started:
            _kill_guests()

    def _reconcile_api(self) -> None:
        pause = self._state.api_pause
        if pause.exists():
            self._stop(_API)
            self._api_returns_at = time.monotonic() + float(pause.read_text())
            pause.unlink()
        elif _API not in self._servers and time.monotonic() >= self._api_returns_at:
            self._start(_API, control_plane.api_server(self._state, self._port))

    def _power_on(self, node: Node) -> None:
        namespaces = ["--net", "--mount", "--pid", "--uts", "--ipc", "--fork", "--kill-child", "--mount-proc"]
        init = [sys.executable, "-m", "dev.cluster.node", str(self._state.folder), node.name, self._cgroup_name(node)]
        self._start(node.name, ["unshare", *namespaces, *init])
        (child,) = wait_for(psutil.Process(self._servers[node.name].pid).children, f"{node.name} to start")
        run("ip", "link", "add", node.name, "type", "veth", "peer", "name", "eth0", "netns", str(child.pid))
        run("ip", "link", "set", node.name, "master", "lan", "up")
        run("ip", "neighbour", "flush", "dev", "lan")

    def _power_off(self, node: Node) -> None:
        run("ip", "link", "delete", node.name)  # First, so that peers hear silence and not closing connections.
        self._servers[node.name].kill()
        cgroups.remove(self._cgroups_of(node))
        self._stop(node.name)

    def _start(self, name: str, argv: list[str | Path]) -> None:
        self._servers[name] = programs.start(argv, self._state.logs / f"{name}.log")
        self._state.running_marker(name).touch()

    def _stop(self, name: str) -> None:
        if server := self._servers.pop(name, None):
            server.kill()
            server.wait()
        self._state.running_marker(name).unlink(missing_ok=True)

    def _cgroup_name(self, node: Node) -> str:
        return f"{self._cgroup_prefix}-{node.name}"

    def _cgroups_of(self, node: Node) -> list[Path]:
        return [parent / self._cgroup_name(node) for parent in cgroups.own_groups()]


def remove_remains(state: State) -> None:
    """Removes what outlasts a cluster's processes. Its mounts and its network end with them."""
    with contextlib.suppress(FileNotFoundError):
        cgroups.remove(map(Path, state.cgroups.read_text().splitlines()))
    shutil.rmtree(state.folder, ignore_errors=True)


def _build_network(api_port: int) -> None:
    run("ip", "link", "set", "lo", "up")
    # A fixed hardware address, or the bridge would change it whenever a node is unplugged.
    run("ip", "link", "add", "lan", "address", "02:00:00:00:00:01", "type", "bridge")
    run("ip", "address", "add", f"{CONTROL_ADDRESS}/24", "dev", "lan")
    run("ip", "link", "set", "lan", "up")
    for node in NODES:
        run("ip", "route", "add", node.pod_range, "via", node.address)
    # Both belong to this network only. With forwarding on, a pod is told at once that there is no route out.
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    Path("/proc/sys/net/ipv4/ip_local_reserved_ports").write_text(str(api_port))


def _kill_guests() -> None:
    """Ends what LocalCluster.popen started in the cluster's network."""
    network = os.readlink("/proc/self/ns/net")
    for pid in set(psutil.pids()) - {os.getpid()}:
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{pid}/ns/net") == network:
                os.kill(pid, signal.SIGKILL)


def _has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def main(state: State, owner: psutil.Process | None) -> None:
    stop_signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stop_signals.append(number))
    unpublished = state.keeper_pid.with_suffix(".new")
    with unpublished.open("w") as pid_file:
        fcntl.flock(pid_file, fcntl.LOCK_EX)
        print(os.getpid(), file=pid_file, flush=True)
        unpublished.rename(state.keeper_pid)
        keeper = Keeper(state)
        try:
            keeper.set_up()
            while not stop_signals and not (owner and _has_ended(owner)):
                keeper.reconcile()
                time.sleep(0.2)
        finally:
            keeper.tear_down()
        remove_remains(state)  # Not after a failure: the logs are wanted, and `down` or the next start removes them.


if __name__ == "__main__":
    main(State(Path(sys.argv[1])), psutil.Process(int(sys.argv[2])) if sys.argv[2:] else None)
