"""The adapter for JAX. A rank has it start JAX's distributed runtime before the user's module is imported."""

from __future__ import annotations

import socket
import sys
import time
from typing import TYPE_CHECKING

from tfx_k8s_trainer._frameworks import AllReduce, Framework

if TYPE_CHECKING:
    from tfx_k8s_trainer._protocol.job_spec import JobSpec
    from tfx_k8s_trainer._protocol.membership import Membership

_COORDINATOR_SECONDS = 5.0


class _Jax(Framework):
    module = "jax"
    read_on_start = ("JAX_",)
    hears_sigterm = True  # orbax checkpoints on JAX's own preemption notice
    starts_first = True
    spans_tpu_hosts = True
    waiting_in = ("/jax/_src/array.py", "/jax/_src/api.py", "/pxla.py", "/pjit.py", "/multihost_utils.py")

    def environment(self, job_spec: JobSpec, members: Membership, rank: int) -> dict[str, str]:
        count, (host, port) = str(len(members.ranks)), job_spec.endpoint(members, 0)
        return {
            # Kubeflow Trainer's names
            "JAX_COORDINATOR_ADDRESS": job_spec.address(members, 0),
            "JAX_NUM_PROCESSES": count,
            "JAX_PROCESS_ID": str(rank),
            # JAXJob's names
            "COORDINATOR_ADDRESS": host,
            "COORDINATOR_PORT": str(port),
            "NUM_PROCESSES": count,
            "PROCESS_ID": str(rank),
        }

    def imports_ahead(self, leading: list[str], sources: str) -> list[str]:
        return ["import jax", *leading]

    def has_started(self) -> bool:
        bridge = sys.modules.get("jax._src.xla_bridge")
        return bool(bridge and bridge.backends_are_initialized())

    def start(self, job_spec: JobSpec, members: Membership, rank: int) -> None:
        import jax

        if rank:
            _await_listener(*job_spec.endpoint(members, 0))
        jax.distributed.initialize(
            coordinator_address=job_spec.address(members, 0),
            num_processes=len(members.ranks),
            process_id=rank,
            cluster_detection_method="deactivate",  # or it asks the Kubernetes API and cloud metadata
            coordinator_bind_address=job_spec.address(members, 0)
            if job_spec.local or job_spec.task.runs_trials
            else None,
        )
        jax.distributed.initialize = _already_initialized

    def count_accelerators(self, kind: str) -> int | None:
        jax = sys.modules.get("jax")
        return sum(device.platform != "cpu" for device in jax.local_devices()) if jax else None

    def all_reduce(self, kind: str | None, size: int) -> AllReduce:
        import jax
        import numpy as np
        from jax.sharding import Mesh, NamedSharding, PartitionSpec

        mesh = Mesh(np.array(jax.devices()), ("parts",))
        by_rows, row = NamedSharding(mesh, PartitionSpec("parts")), np.ones((1, size), np.float32)
        ones = jax.make_array_from_callback((mesh.size, size), by_rows, lambda _: row)
        add = jax.jit(lambda rows: rows.sum(0), out_shardings=NamedSharding(mesh, PartitionSpec()))
        return AllReduce(lambda: float(add(ones).addressable_data(0)[-1]), mesh.size)


def _await_listener(host: str, port: int) -> None:
    """gRPC waits a second or more after a refused connection, which would be most of a restart."""
    deadline = time.monotonic() + _COORDINATOR_SECONDS
    while time.monotonic() < deadline:
        try:
            return socket.create_connection((host, port), timeout=1).close()
        except OSError:
            time.sleep(0.01)
    return None


def _already_initialized(*args: object, **kwargs: object) -> None:
    """Scripts written for JAXJob call initialize themselves, and JAX refuses a second call."""


FRAMEWORK = _Jax()
