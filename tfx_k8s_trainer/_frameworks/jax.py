"""JAX: the distributed runtime is up before the user's module is imported."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from tfx_k8s_trainer._frameworks import Framework

if TYPE_CHECKING:
    from tfx_k8s_trainer._pod.briefing import Briefing


class _Jax(Framework):
    module = "jax"
    read_on_start = ("JAX_",)
    hears_sigterm = True  # orbax checkpoints on JAX's own preemption notice

    def environment(self, briefing: Briefing, rank: int) -> dict[str, str]:
        count = str(briefing.num_ranks)
        return {
            # Kubeflow Trainer's names
            "JAX_COORDINATOR_ADDRESS": briefing.address(0),
            "JAX_NUM_PROCESSES": count,
            "JAX_PROCESS_ID": str(rank),
            # JAXJob's names
            "COORDINATOR_ADDRESS": briefing.hosts[0],
            "COORDINATOR_PORT": str(briefing.ports[0]),
            "NUM_PROCESSES": count,
            "PROCESS_ID": str(rank),
        }

    def warm_up(self, import_dependencies: Callable[[], None]) -> None:
        # Nothing else: a library that touches a device on import would fix the device list too early.
        with contextlib.suppress(ImportError):
            import jax  # noqa: F401

    def start(self, briefing: Briefing, rank: int) -> None:
        import jax

        jax.distributed.initialize(
            coordinator_address=briefing.address(0),
            num_processes=briefing.num_ranks,
            process_id=rank,
            cluster_detection_method="deactivate",  # or it asks the Kubernetes API and cloud metadata
            coordinator_bind_address=briefing.address(0) if briefing.local else None,
        )
        jax.distributed.initialize = _already_initialized

    def count_accelerators(self, kind: str) -> int | None:
        return sum(device.platform != "cpu" for device in sys.modules["jax"].local_devices())


def _already_initialized(*args: object, **kwargs: object) -> None:
    """Scripts written for JAXJob call initialize themselves, and JAX refuses a second call."""


FRAMEWORK = _Jax()
