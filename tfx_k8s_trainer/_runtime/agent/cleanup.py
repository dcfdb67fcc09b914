"""Cleans up for the agent between attempts: it refreshes cached folder listings and empties shared memory."""

from __future__ import annotations

import itertools
import os

from tfx_k8s_trainer import _storage
from tfx_k8s_trainer._debug import swallowed
from tfx_k8s_trainer._protocol.job_spec import JobSpec

_MAX_FOLDERS = 100
_SHARED_MEMORY = "/dev/shm"


def refresh_checkpoints(job_spec: JobSpec) -> None:
    """A rank that looked for a checkpoint before another wrote it must not go on believing that there is none."""
    if not _storage.is_uri(job_spec.checkpoint_dir):
        with swallowed(OSError):
            _refresh_below(job_spec.checkpoint_dir)


@_storage.bounded
def _refresh_below(top: str) -> None:
    for folder, _, _ in itertools.islice(os.walk(top), _MAX_FOLDERS):
        _storage.refresh(folder)


class SharedMemory:
    """Killed loaders leave their batches there, where they count against the pod's memory."""

    def __init__(self, job_spec: JobSpec) -> None:
        is_ours = job_spec.owns_shared_memory and os.path.isdir(_SHARED_MEMORY)
        self._before = set(os.listdir(_SHARED_MEMORY)) if is_ours else None

    def clear(self) -> None:
        if self._before is not None:
            for name in set(os.listdir(_SHARED_MEMORY)) - self._before:
                with swallowed(OSError):
                    os.remove(os.path.join(_SHARED_MEMORY, name))
