"""The folder in which a framework keeps what a rank has compiled, for the next rank of the same fork server.

It lies in the worker's scratch folder. So it is removed with the worker, and never meets another processor or image.
"""

from __future__ import annotations

import os
import shutil

from tfx_k8s_trainer import _debug, _frameworks


def prepare(folder: str, framework: _frameworks.Framework) -> None:
    """The fork server calls it before each fork, when nothing of the last attempt is alive."""
    with _debug.swallowed(OSError):
        framework.repair_compile_cache(folder)
        if _size(folder) >= _frameworks.MAX_COMPILE_CACHE_BYTES:
            shutil.rmtree(folder)
        os.makedirs(folder, mode=0o700, exist_ok=True)


def _size(folder: str) -> int:
    return sum(os.lstat(os.path.join(parent, name)).st_size for parent, _, names in os.walk(folder) for name in names)
