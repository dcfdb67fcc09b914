"""Who may use a run's files: the caller, the workers, and other users only as the caller's umask allows.

Workers of another user come in through a group. The driver opens the run folder to it and closes it again, in
`_driver/access.py`. This is the workers' side.
"""

from __future__ import annotations

import os
import stat
from typing import NamedTuple

from tfx_k8s_trainer import _storage
from tfx_k8s_trainer._debug import swallowed
from tfx_k8s_trainer._protocol import codec


@codec.record
class RunSharing(NamedTuple):
    user: int  # the caller, as the storage sees it
    umask: int  # the caller's
    group: int | None = None  # through which workers of another user come in; None if no worker needs one

    def umask_of(self, worker: int) -> int:
        """A worker of another user leaves its files to the group, or the caller could not read and delete them."""
        umask = self.umask | stat.S_IWOTH
        return umask if self.group is None or worker == self.user else umask & ~stat.S_IRWXG


def adopt_umask(sharing: RunSharing | None) -> None:
    """For a worker's first process, from which the ranks inherit it."""
    if sharing:
        os.umask(sharing.umask_of(os.geteuid()))


def is_open_to(group: int | None, folder: os.stat_result) -> bool:
    """False too on storage that has no modes, such as a mounted bucket that shows every folder as open to all."""
    return folder.st_gid == group and folder.st_mode & (stat.S_IWGRP | stat.S_IWOTH) == stat.S_IWGRP


@_storage.bounded
def hand_over(run_dir: str, sharing: RunSharing | None) -> None:
    """Lets the caller read and delete what workers wrote with modes of their own, as safetensors does with 0600."""
    if not sharing or _storage.is_uri(run_dir) or not is_open_to(sharing.group, os.stat(run_dir)):
        return
    for entry in _storage.walk(run_dir, skip_forbidden=True):
        with swallowed(OSError):
            _give(entry.path, sharing)


def _give(path: str, sharing: RunSharing) -> None:
    info = os.lstat(path)
    is_folder = stat.S_ISDIR(info.st_mode)
    is_also_elsewhere = not is_folder and info.st_nlink > 1
    if info.st_uid == sharing.user or stat.S_ISLNK(info.st_mode) or is_also_elsewhere:
        return
    assert sharing.group is not None
    if info.st_gid != sharing.group:
        os.chown(path, -1, sharing.group)
    for_group = stat.S_IRWXG if is_folder else stat.S_IRGRP
    if info.st_mode & (for_group | stat.S_IWOTH) != for_group:
        os.chmod(path, (stat.S_IMODE(info.st_mode) | for_group) & ~stat.S_IWOTH)
    if os.geteuid() == 0:  # this fails where a file server squashes root, and then the group does it
        os.chown(path, sharing.user, -1)
