"""Decides who may read a copy of an input file in the cache: nobody who cannot read the file itself."""

from __future__ import annotations

import os
import stat
from pathlib import Path

from tfx_k8s_trainer import _storage

_OWNER_ONLY = 0o600


def of_copy(source: str, folder: str) -> int:
    """The widest mode for a file in this local folder, before the umask. Who may read a URI is not known."""
    if _storage.is_uri(source):
        return _OWNER_ONLY
    home = os.stat(folder)
    group = home.st_gid if home.st_mode & stat.S_ISGID else os.getegid()  # that the copy will have
    path = Path(source).resolve()
    needs = [(path.stat(), stat.S_IRGRP, stat.S_IROTH)]
    needs += [(above.stat(), stat.S_IXGRP, stat.S_IXOTH) for above in path.parents]
    is_for_group = True
    is_for_all = True
    for found, group_bit, others_bit in needs:
        lets_all_in = bool(found.st_mode & group_bit and found.st_mode & others_bit)
        is_for_all &= lets_all_in
        is_for_group &= lets_all_in or bool(found.st_gid == group and found.st_mode & group_bit)
    return _OWNER_ONLY | (stat.S_IRGRP if is_for_group else 0) | (stat.S_IROTH if is_for_all else 0)
