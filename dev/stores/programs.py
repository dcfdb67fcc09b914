"""Installs the programs that the stores are made of, and checks that this machine can run them."""

import os
import subprocess
import sys
from pathlib import Path

from dev.environment import debian
from dev.environment.tools import TOOLS, build_once, conda_install, is_built

_PREFIX = TOOLS / "stores"
_CONDA_PACKAGES = ("gcsfuse=40.0.0", "minio-server=2025.01.20.14.49.07")
_DEBIAN_PACKAGES = {"bindfs": "bindfs", "fusermount3": "fuse3", "ip": "iproute2", "openssl": "openssl"}
GCSFUSE = _PREFIX / "bin" / "gcsfuse"
MINIO = _PREFIX / "bin" / "minio"


def why_unsupported() -> str | None:
    """Why this machine cannot run the stores, whatever is installed. None if it can."""
    if sys.platform != "linux":
        return "the test stores need Linux"
    if os.geteuid() != 0:
        return "the test stores need root"
    trial = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "true"]
    if subprocess.run(trial, capture_output=True, check=False).returncode:
        return "the test stores need namespaces of their own, which this machine refuses"
    if not Path("/dev/fuse").exists():
        return "the test stores need /dev/fuse"
    return None


def why_unavailable() -> str | None:
    if reason := why_unsupported():
        return reason
    if debian.missing(_DEBIAN_PACKAGES) or not is_built(_PREFIX, _CONDA_PACKAGES):
        return "the test stores are not installed: run `.venv/bin/python -m dev.stores install`"
    return None


def install() -> None:
    debian.install(_DEBIAN_PACKAGES)
    build_once(_PREFIX, _CONDA_PACKAGES, lambda folder: conda_install(folder, _CONDA_PACKAGES))
