"""Checks that a worker shares the run folder with the driver, and words the error if it does not.

The agent uses it as it starts, and so does `doctor`'s probe.
"""

from __future__ import annotations

import errno
import os

from tfx_k8s_trainer import _storage
from tfx_k8s_trainer._errors import ConfigError
from tfx_k8s_trainer._protocol import folder
from tfx_k8s_trainer._protocol.causes import TaskError
from tfx_k8s_trainer._protocol.folder import LaunchToken, RunFolder

_NETWORK_FILE_SYSTEM_LAG = 6.0
_CLOUD_CREDENTIALS_LAG = 30.0
_OUTAGES = (errno.ETIMEDOUT, errno.ESTALE, errno.ENOTCONN, errno.EIO)


def denied(verb: str, path: str, error: OSError, local: bool) -> TaskError:
    if _storage.is_uri(path):
        cure = "Give the workers access to the bucket, through service_account or env."
    elif error.errno in _OUTAGES or (local and _storage.may_pass(error)):
        cure = "Check the mount and its server."
    elif local:
        cure = "Check the folder's permissions."
    elif isinstance(error, PermissionError):
        groups = ", ".join(map(str, sorted({os.getegid(), *os.getgroups()})))
        cure = (
            f"Workers run as user {os.geteuid()}, in the groups {groups}. Give one of those groups that folder and a "
            "way through all above it (chgrp; chmod g+x), or name the folder's owner as runAsUser in pod_template."
        )
    else:
        cure = "In volumes, mount the storage that holds it, writable and at the same path as the pipeline sees it."
    return TaskError("setup", f"cannot {verb} {path} ({error.strerror or error})", cure)


def read_launch_token(run_dir: str, launch: str, local: bool, at_least: float = 0) -> LaunchToken:
    """The token is written for this launch, so an old copy of the folder does not pass for the shared one."""
    run = RunFolder(run_dir)

    def read() -> LaunchToken:
        for path in (run.launch_token_of(launch), run.launch_token):
            if launch_token := folder.read(LaunchToken, path):
                if launch_token.launch != launch:
                    raise OSError("it holds another run's files")
                return launch_token
        raise OSError("it is not there")

    def read_or_reconnect() -> LaunchToken:
        try:
            return read()
        except OSError:
            _storage.reconnect()
            raise

    lag = _CLOUD_CREDENTIALS_LAG if _storage.is_uri(run_dir) else _NETWORK_FILE_SYSTEM_LAG
    try:
        # Even a bucket's refusal may pass, as a new pod may not get its identity at once.
        return _storage.retry(read_or_reconnect, max(lag, at_least), even_if_refused=_storage.is_uri(run_dir))
    except ConfigError as error:
        raise TaskError("setup", f"has no library to read {run_dir}", str(error)) from None
    except OSError as error:
        raise denied("see the pipeline root at", run_dir, error, local) from None
