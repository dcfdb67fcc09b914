"""Checks that a worker shares the run folder with the driver, and words the error if it does not.

The agent uses it as it starts, and so does `doctor`'s probe.
"""

from __future__ import annotations

import errno
import time

from tfx_k8s_trainer import _storage
from tfx_k8s_trainer._errors import ConfigError
from tfx_k8s_trainer._protocol import folder
from tfx_k8s_trainer._protocol.causes import TaskError
from tfx_k8s_trainer._protocol.folder import LaunchToken, RunFolder

_NETWORK_FILE_SYSTEM_LAG = 3.0
_CLOUD_CREDENTIALS_LAG = 30.0  # a new pod may not get its identity at once


def denied(verb: str, path: str, error: OSError, local: bool) -> TaskError:
    if _storage.is_uri(path):
        cure = "Give the workers access to the bucket, through service_account or env."
    elif local:
        cure = "Check the folder's permissions."
    else:
        cure = "In volumes, mount the storage that holds it, writable and at the same path as the pipeline sees it."
    return TaskError("setup", f"cannot {verb} {path} ({error.strerror or error})", cure)


def may_pass(error: OSError) -> bool:
    """True if storage is full or away. False if this user may not write to it."""
    is_final = isinstance(error, (PermissionError, NotADirectoryError)) or error.errno == errno.EROFS
    return not is_final and "Forbidden" not in str(error)  # gcsfs has no class for that


def read_launch_token(run_dir: str, launch: str, local: bool, at_least: float = 0) -> LaunchToken:
    """The token is written for this launch, so an old copy of the folder does not pass for the shared one."""
    lag = _CLOUD_CREDENTIALS_LAG if _storage.is_uri(run_dir) else _NETWORK_FILE_SYSTEM_LAG
    run = RunFolder(run_dir)
    deadline = time.monotonic() + max(lag, at_least)
    while True:
        try:
            launch_token = folder.read(LaunchToken, run.launch_token_of(launch)) or folder.read(
                LaunchToken, run.launch_token
            )
            if launch_token and launch_token.launch == launch:
                return launch_token
            raise OSError("it holds another run's files" if launch_token else "it is not there")
        except ConfigError as error:
            raise TaskError("setup", f"has no library to read {run_dir}", str(error)) from None
        except OSError as error:
            if time.monotonic() > deadline:
                raise denied("see the pipeline root at", run_dir, error, local) from None
            _storage.reconnect()
            time.sleep(0.5)
