"""What the executor tells every agent of one launch."""

from __future__ import annotations

import json
import os
import zlib
from typing import Any, NamedTuple

ARCHIVE_FILE = "agent.zip"
BRIEFING_FILE = "briefing"

# What differs from worker to worker, or is known only on the node, arrives in the environment.
INDEX_VARIABLE = "TFX_K8S_TRAINER_INDEX"
OFFSET_VARIABLE = "TFX_K8S_TRAINER_OFFSET"
CPUS_VARIABLE = "TFX_K8S_TRAINER_CPUS"
SCRATCH_VARIABLE = "TFX_K8S_TRAINER_SCRATCH"
TERMINATION_VARIABLE = "TFX_K8S_TRAINER_TERMINATION_LOG"
LISTENER_VARIABLE = "TFX_K8S_TRAINER_LISTENER"


class Task(NamedTuple):
    """The user's function and its arguments."""

    module: str
    function: str
    fn_args: dict[str, Any]  # FnArgs's fields, less the output folders, custom_config and data_accessor
    custom_config: str  # JSON, as TFX passes it
    examples: list[dict[str, Any]]  # the Examples artifacts, from which data_accessor is built


class Briefing(NamedTuple):
    name: str
    launch: str
    token: str
    task: Task
    framework: str
    run_dir: str
    checkpoint_dir: str
    hosts: list[str]  # one for each worker, parameter servers last
    ports: list[int]  # the ranks' ports; the list repeats when it is shorter than the group
    hub_port: int
    local: bool = False
    num_ps: int = 0
    ranks_per_worker: int = 1
    gpus_per_worker: int = 0
    gpu_resource: str = "nvidia.com/gpu"
    hosts_per_slice: int = 0  # 0 without TPUs
    privileged: bool = False
    template_has_gpus: bool = False
    user_variables: tuple[str, ...] = ()  # set by the user, so never by us
    secret_variables: tuple[str, ...] = ()
    search_path: tuple[str, ...] = ()
    stall_timeout: float | None = None
    grace_seconds: float = 30.0
    settle_seconds: float = 0.0  # after the last worker is up, for its name to reach DNS

    @property
    def num_workers(self) -> int:
        return len(self.hosts) - self.num_ps

    @property
    def num_ranks(self) -> int:
        return len(self.hosts) * self.ranks_per_worker

    def ranks_of(self, worker: int) -> range:
        return range(worker * self.ranks_per_worker, (worker + 1) * self.ranks_per_worker)

    def address(self, rank: int) -> str:
        return f"{self.hosts[rank // self.ranks_per_worker]}:{self.ports[rank % len(self.ports)]}"

    def is_server(self, rank: int) -> bool:
        """With parameter servers only the chief runs `run_fn`; every other rank serves it."""
        return self.num_ps > 0 and rank > 0

    def encode(self) -> bytes:
        return zlib.compress(json.dumps(self._asdict()).encode())


def load(folder: str) -> Briefing:
    with open(os.path.join(folder, BRIEFING_FILE), "rb") as file:
        fields = json.loads(zlib.decompress(file.read()))
    return Briefing(**{**fields, "task": Task(*fields["task"])})
