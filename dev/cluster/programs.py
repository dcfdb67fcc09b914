"""The programs that the cluster is made of, and what it needs of the machine."""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

from dev.cluster import cgroups
from dev.environment.tools import TOOLS, build_once, conda_install

PREFIX = TOOLS / "kubernetes"
_CONDA_PACKAGES = (
    *("kubernetes-server=1.34", "kubernetes-node=1.34", "kubernetes-client=1.34"),
    *("etcd=3.4", "coredns=1.8", "cni-plugins=1.3", "runc=1.4"),
)
_DEBIAN_PACKAGES = {
    "busybox": "busybox-static",
    "containerd": "containerd",
    "ip": "iproute2",
    "iptables": "iptables",
    "nft": "nftables",
    "openssl": "openssl",
}
PATH = f"{PREFIX / 'bin'}:/usr/sbin:/usr/bin:/sbin:/bin"
NEW_CGROUP_NAMESPACE = 0x02000000
NEW_NETWORK_NAMESPACE = 0x40000000


def why_unsupported() -> str | None:
    """What no installing can cure."""
    if sys.platform != "linux":
        return "the test cluster needs Linux"
    if os.geteuid() != 0:
        return "the test cluster needs root"
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True, check=False).returncode:
        return "the test cluster needs namespaces of its own, which this machine refuses"
    return cgroups.why_unusable()


def why_unavailable() -> str | None:
    if reason := why_unsupported():
        return reason
    if missing := _missing_debian_packages():
        return f"the test cluster needs {', '.join(missing)}: run `.venv/bin/python -m dev.cluster install`"
    return None


def install_debian_packages() -> None:
    if missing := _missing_debian_packages():
        environment = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
        for arguments in (["update"], ["install", "--yes", "--no-install-recommends", *missing]):
            subprocess.run(["apt-get", "-qq", *arguments], env=environment, check=True)


def install_kubernetes() -> None:
    build_once(PREFIX, _CONDA_PACKAGES, lambda folder: conda_install(folder, _CONDA_PACKAGES))


def run(*argv: str | Path) -> str:
    """Runs a set-up command. Its errors go to the caller's log."""
    return subprocess.run(argv, stdout=subprocess.PIPE, text=True, check=True).stdout


def start(argv: list[str | Path], log: Path) -> subprocess.Popen[bytes]:
    """Starts a server that dies with its parent, however the parent ends."""
    with log.open("ab") as output:
        command = ["setpriv", "--pdeathsig", "KILL", *argv]
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)


def unshare(namespace: int) -> None:
    if ctypes.CDLL(None, use_errno=True).unshare(namespace):  # os.unshare needs Python 3.12.
        raise OSError(ctypes.get_errno(), "unshare failed")


def _missing_debian_packages() -> list[str]:
    return [package for program, package in _DEBIAN_PACKAGES.items() if not shutil.which(program, path=PATH)]
