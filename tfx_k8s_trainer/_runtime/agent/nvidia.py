"""Finds NVIDIA's driver, which the node mounts into the container. The agent checks it before any rank starts."""

from __future__ import annotations

import os
from collections.abc import Mapping

from tfx_k8s_trainer._protocol.causes import TaskError

LIBRARY = "libcuda.so.1"
_GKE_FOLDER = "/usr/local/nvidia"


def missing_paths(environment: Mapping[str, str], folder: str = _GKE_FOLDER) -> dict[str, str]:
    """GKE mounts the driver where only some images look. It goes last, so an image's compatibility library wins."""
    if not os.path.exists(f"{folder}/lib64/{LIBRARY}"):
        return {}
    wanted = {"LD_LIBRARY_PATH": f"{folder}/lib64", "PATH": f"{folder}/bin"}
    return {
        name: ":".join(filter(None, [environment.get(name), path]))
        for name, path in wanted.items()
        if path not in environment.get(name, "").split(":")
    }


def check_library() -> None:
    """Without it a framework only says that it has no GPU. Loading it opens no device."""
    try:
        import ctypes

        ctypes.CDLL(LIBRARY)
    except ImportError:
        return  # a Python without ctypes leaves it to the framework
    except OSError as error:
        cure = (
            "Add the driver's folder to LD_LIBRARY_PATH in env. If the container has no driver at all, the cluster "
            'may need {"spec": {"runtimeClassName": "nvidia"}} in pod_template.'
        )
        raise TaskError("setup", f"has GPUs but cannot load NVIDIA's driver ({error})", cure) from None
