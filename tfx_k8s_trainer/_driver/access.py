"""Sets who may write to a run folder, and makes the key with which the coordinator signs the result.

`launching` opens the folder to the workers before they start, and `run` closes it when they are gone.
"""

from __future__ import annotations

import os
import posixpath
import secrets

from tfx_k8s_trainer import _storage
from tfx_k8s_trainer._backends.plan import Plan
from tfx_k8s_trainer._debug import swallowed
from tfx_k8s_trainer._protocol.folder import RunFolder


def key_of(run: RunFolder) -> str:
    """Makes one if there is none."""
    if not _storage.exists(run.key) or not _storage.size(run.key):
        _storage.write(run.key, secrets.token_hex(16).encode(), mode=0o600)
    return _storage.read(run.key).decode()


def open_to_workers(plan: Plan, are_this_user: bool) -> None:
    """A pod may run as any user, and which one is often known only to its image."""
    run, mode = plan.folder, 0o755 if are_this_user else 0o777
    for path in _written_by_workers(run):
        _storage.make_folder(path)
        # Workers make each attempt's folder, and cannot replace what is ours.
        _storage.set_mode(path, mode | 0o1000 if path == run.path and not are_this_user else mode)
    for path in filter(None, [plan.checkpoint_dir, plan.cache_dir]):
        if os.path.isdir(os.path.dirname(path)):  # otherwise it may exist only in the pods
            with swallowed(OSError):
                _storage.make_folder(path)
                _storage.set_mode(path, mode)


def close(run: RunFolder) -> None:
    """Once no worker is left."""
    for path in _written_by_workers(run):
        _storage.set_mode(path, 0o755)


def _written_by_workers(run: RunFolder) -> list[str]:
    return [run.path, run.notes, run.group, posixpath.dirname(run.proof(0)), run.checkpoints]
