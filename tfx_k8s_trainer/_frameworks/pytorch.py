"""PyTorch: the variables that torchrun sets."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from tfx_k8s_trainer._frameworks import Framework

if TYPE_CHECKING:
    from tfx_k8s_trainer._pod.briefing import Briefing


class _PyTorch(Framework):
    module = "torch"
    rank_per_gpu = True

    def environment(self, briefing: Briefing, rank: int) -> dict[str, str]:
        worker, local_rank = divmod(rank, briefing.ranks_per_worker)
        variables = {
            "RANK": rank,
            "WORLD_SIZE": briefing.num_ranks,
            "LOCAL_RANK": local_rank,
            "LOCAL_WORLD_SIZE": briefing.ranks_per_worker,
            "GROUP_RANK": worker,
            "NODE_RANK": worker,
            "GROUP_WORLD_SIZE": briefing.num_workers,
            "ROLE_RANK": rank,
            "ROLE_WORLD_SIZE": briefing.num_ranks,
            "MASTER_ADDR": briefing.hosts[0],
            "MASTER_PORT": briefing.ports[0],
            "TORCHELASTIC_RUN_ID": briefing.name,  # tells Lightning not to start processes of its own
            "PET_NNODES": briefing.num_workers,
            "PET_NODE_RANK": worker,
            "PET_NPROC_PER_NODE": briefing.ranks_per_worker,
            "PET_MASTER_ADDR": briefing.hosts[0],
            "PET_MASTER_PORT": briefing.ports[0],
        }
        if briefing.local:
            variables["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        return {name: str(value) for name, value in variables.items()}

    def count_accelerators(self, kind: str) -> int | None:
        if "torch" not in sys.modules or kind != "gpu":
            return None
        cuda = sys.modules["torch"].cuda
        return int(cuda.device_count()) if cuda.is_available() else 0  # the count alone ignores a driver too old

    def missed_group(self) -> str | None:
        distributed = sys.modules.get("torch.distributed")
        # init_process_group wraps sys.excepthook, which is the one trace that destroy_process_group leaves.
        if distributed and (distributed.is_initialized() or sys.excepthook is not sys.__excepthook__):
            return None
        return "torch.distributed.init_process_group"

    def cure(self, traceback: str) -> str:
        if "shared memory" in traceback or "Bus error" in traceback:
            return "DataLoader workers pass batches through /dev/shm. Raise shm_size."
        return ""


FRAMEWORK = _PyTorch()
