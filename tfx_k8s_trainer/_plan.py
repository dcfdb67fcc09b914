"""Who runs what, and where. Frozen data and pure functions of it."""

from __future__ import annotations

import dataclasses
import hashlib
import re
import unicodedata
from typing import Any

from tfx_k8s_trainer._config import values
from tfx_k8s_trainer._config.args import TrainingArgs
from tfx_k8s_trainer._config.tpu import Tpu
from tfx_k8s_trainer._pod.briefing import Briefing, Task
from tfx_k8s_trainer._pod.layout import RunFolder

_LONGEST_TITLE = 28  # leaves room, within 63 characters, for the hash, the launch, the pool and the pod's suffix


@dataclasses.dataclass(frozen=True)
class Pool:
    """Workers that are alike: all of them, one TPU slice, or the parameter servers."""

    suffix: str
    first: int
    size: int
    has_accelerators: bool = True

    @property
    def workers(self) -> range:
        return range(self.first, self.first + self.size)


@dataclasses.dataclass(frozen=True)
class Plan:
    name: str
    args: TrainingArgs  # resolved
    task: Task
    run_dir: str
    default_image: str
    lineage: str = ""  # a run resumes from an earlier one's checkpoint only if this is the same
    uninherited: tuple[str, ...] = ()  # variables of this process that local workers must not get

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.run_dir)

    @property
    def checkpoint_dir(self) -> str:
        return str(self.args.checkpoint_dir or self.folder.checkpoints)

    @property
    def tpu(self) -> Tpu | None:
        return Tpu(**self.args.tpu) if self.args.tpu else None

    @property
    def size(self) -> int:
        """Workers, parameter servers included."""
        return self.args.num_workers + self.args.num_ps

    @property
    def ranks_per_worker(self) -> int:
        return self.args.processes_per_worker or 1

    @property
    def pools(self) -> list[Pool]:
        tpu, workers = self.tpu, self.args.num_workers
        if tpu and tpu.num_slices > 1:
            return [Pool(f"-s{i}", i * tpu.hosts_per_slice, tpu.hosts_per_slice) for i in range(tpu.num_slices)]
        servers = [Pool("-ps", workers, self.args.num_ps, has_accelerators=False)] if self.args.num_ps else []
        return [Pool("", 0, workers), *servers]

    def briefing(self, launch: str, token: str, **placement: Any) -> Briefing:
        """`placement` holds the fields that only a backend knows."""
        args = self.args
        return Briefing(
            name=self.name,
            launch=launch,
            token=token,
            task=self.task,
            framework=args.framework,
            run_dir=self.run_dir,
            checkpoint_dir=self.checkpoint_dir,
            num_ps=args.num_ps,
            ranks_per_worker=self.ranks_per_worker,
            gpus_per_worker=args.num_gpus_per_worker,
            gpu_resource=args.gpu_resource,
            stall_timeout=None if args.stall_timeout is None else values.seconds(args.stall_timeout),
            **placement,
        )


def run_name(title: str, identity: str) -> str:
    """A DNS label that people can read, and that is the same whenever `identity` is."""
    plain = unicodedata.normalize("NFKD", title).encode("ascii", "ignore").decode().lower()
    slug = re.sub(r"[^a-z0-9]+", "-", plain)[-_LONGEST_TITLE:].strip("-").lstrip("-0123456789")
    return f"{slug or 'trainer'}-{hashlib.sha256(identity.encode(errors='backslashreplace')).hexdigest()[:8]}"


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")
