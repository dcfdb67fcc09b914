"""Who may use a run's files: the caller, the workers, and other users only as the caller's umask allows."""

from __future__ import annotations

from typing import NamedTuple

from tfx_k8s_trainer._protocol import codec


@codec.record
class RunSharing(NamedTuple):
    user: int  # the caller, as the storage sees it
    umask: int  # the caller's
    group: int | None = None  # through which workers of another user come in; None if no worker needs one


Sharing = RunSharing
