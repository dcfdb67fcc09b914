"""Has a rank wait for rank 0's store before PyTorch connects to it. The adapter installs this as a rank starts.

PyTorch sleeps for half a second or more after a refused connection, which is most of the time of a restart.
"""

from __future__ import annotations

import functools
import socket
import sys
import time
from typing import Any

from tfx_k8s_trainer import _import_hooks

_MODULE = "torch.distributed.rendezvous"
_POLL_SECONDS = 0.005
_WAIT_SECONDS = 3.0  # after that, PyTorch's own retries take over


def connect_promptly() -> None:
    _import_hooks.after_import(_MODULE, _wrap)


def _wrap() -> None:
    module: Any = sys.modules[_MODULE]
    stock = getattr(module, "_create_c10d_store", None)
    if stock is None:  # another version, which is only slower
        return

    @functools.wraps(stock)
    def create(hostname: str, port: int, rank: int, *args: Any, **kwargs: Any) -> Any:
        if rank != 0:
            _wait_for_listener(hostname, port)
        return stock(hostname, port, rank, *args, **kwargs)

    module._create_c10d_store = create


def _wait_for_listener(host: str, port: int) -> None:
    deadline = time.monotonic() + _WAIT_SECONDS
    while time.monotonic() < deadline:
        try:
            socket.create_connection((host, port), _WAIT_SECONDS).close()
        except ConnectionRefusedError:
            time.sleep(_POLL_SECONDS)
        except (OSError, OverflowError):  # PyTorch says better what is wrong
            return
        else:
            return
