"""Which accelerators a worker may use. The decisions take the environment and the device files as arguments."""

from __future__ import annotations

import glob
import os
from collections.abc import Mapping
from typing import NamedTuple

from tfx_k8s_trainer._protocol.briefing import Briefing

VISIBLE = "CUDA_VISIBLE_DEVICES"  # AMD's HIP runtime reads it too
CPU_INSTEAD = {
    "gpu": f'To train on the CPU on purpose, set {VISIBLE} to "" in env.',
    "tpu": 'To train on the CPU on purpose, set JAX_PLATFORMS to "cpu" in env.',
}


class Hardware(NamedTuple):
    gpus: int = 0
    tpus: int = 0
    mounted: tuple[str, ...] = ()  # NVIDIA's device plugin can name the allocation by mounts instead of a variable


class Allocation(NamedTuple):
    gpus: list[str] | None  # None leaves the visible devices as they are
    warning: str = ""


def find_hardware(gpu_resource: str) -> Hardware:
    gpu_files = "/dev/nvidia[0-9]*" if gpu_resource.startswith("nvidia.com/") else "/dev/dri/renderD*"
    mounts = glob.glob("/var/run/nvidia-container-devices/*")
    return Hardware(
        gpus=len(glob.glob(gpu_files) or glob.glob("/dev/dxg")),
        tpus=len(glob.glob("/dev/accel[0-9]*") or glob.glob("/dev/vfio/[0-9]*")),
        mounted=tuple(sorted(os.path.basename(path) for path in mounts if os.path.basename(path) != "cdi")),
    )


def promised(briefing: Briefing, worker: int, environment: Mapping[str, str]) -> str | None:
    """The kind of accelerator that this worker must see, unless the user has chosen the CPU."""
    if briefing.hosts_per_slice:
        chose_cpu = "JAX_PLATFORMS" in briefing.user_variables and environment.get("JAX_PLATFORMS") == "cpu"
        return None if chose_cpu else "tpu"
    chose_cpu = VISIBLE in briefing.user_variables and not environment.get(VISIBLE)
    return "gpu" if briefing.gpus_per_worker and worker < briefing.num_workers and not chose_cpu else None


def allocate(briefing: Briefing, worker: int, environment: Mapping[str, str], hardware: Hardware) -> Allocation:
    count = briefing.gpus_per_worker if worker < briefing.num_workers else 0
    if briefing.local or VISIBLE in briefing.user_variables:
        return Allocation([gpu for gpu in environment.get(VISIBLE, "").split(",") if gpu])
    if not count:
        # Unless the pod template asked for some, any GPU in sight is a neighbour's.
        return Allocation([] if briefing.privileged and not briefing.template_has_gpus else None)
    in_order = [str(index) for index in range(count)]
    if not briefing.privileged or hardware.gpus <= count:
        return Allocation(in_order)
    for named in (environment.get("NVIDIA_VISIBLE_DEVICES", "").split(","), list(hardware.mounted)):
        if len(named) == count and all(gpu.startswith(("GPU-", "MIG-")) or gpu.isdigit() for gpu in named):
            return Allocation(named)
    return Allocation(
        None,
        f"GPUs MAY BE SHARED: privileged workers see all {hardware.gpus} GPUs of their node, and the device plugin "
        f"does not say which {count} are theirs. Set privileged to false, or give each worker a whole node.",
    )
