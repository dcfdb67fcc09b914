"""Control groups (v1) for the nodes, made below the caller's own so that its limits hold for the pods too."""

import contextlib
import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from dev.cluster.waiting import wait_for

ROOT = Path("/sys/fs/cgroup")


def hierarchies() -> dict[str, str]:
    """Each hierarchy's controllers, such as `cpu,cpuacct` or `name=systemd`, with this process's path in it."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    return {controllers: path for _, controllers, path in lines if controllers}


def mount_point(controllers: str) -> Path:
    return ROOT / controllers.removeprefix("name=")


def own_groups() -> list[Path]:
    return [mount_point(controllers) / path.lstrip("/") for controllers, path in hierarchies().items()]


def why_unusable() -> str | None:
    if "memory" not in hierarchies():
        return "the test cluster needs cgroup v1, and this machine has only v2"
    if closed := [str(group) for group in own_groups() if not os.access(group, os.W_OK)]:
        return f"the test cluster cannot write to {closed[0]}"
    return None


def create_and_join(name: str) -> None:
    for parent in own_groups():
        group = parent / name
        group.mkdir(exist_ok=True)
        for setting in ("cpuset.cpus", "cpuset.mems"):  # A new cpuset is empty, and takes no process until filled.
            if (parent / setting).exists():
                (group / setting).write_text((parent / setting).read_text())
        (group / "cgroup.procs").write_text("0")


def remove(groups: Iterable[Path]) -> None:
    """Waits, since a group stays busy until the last of its killed processes is gone."""
    for group in groups:
        wait_for(partial(_try_to_remove, group), f"{group} to empty")


def _try_to_remove(group: Path) -> bool:
    for folder, _, _ in os.walk(group, topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(folder)
    return not group.exists()
