"""Where this process stands in its group."""

from __future__ import annotations

import functools
import json
import os
import tempfile
from typing import NamedTuple

# In the environment, so that DataLoader workers and other children of a rank see it too.
CONTEXT_VARIABLE = "TFX_K8S_TRAINER_CONTEXT"


class Context(NamedTuple):
    """A rank is one training process; `attempt` counts from 1."""

    rank: int
    world_size: int
    local_rank: int
    attempt: int
    checkpoint_dir: str

    @property
    def is_chief(self) -> bool:
        return self.rank == 0


def context() -> Context:
    """This process's place in the group. Under TFX's stock Trainer it is a group of one."""
    described = os.environ.get(CONTEXT_VARIABLE)
    if described:
        return Context(**json.loads(described))
    return Context(rank=0, world_size=1, local_rank=0, attempt=1, checkpoint_dir=_checkpoints_alone())


def _checkpoints_alone() -> str:
    """A temporary folder for each call of `run_fn`: two Trainers in one process must not resume from each other."""
    import inspect

    frame = inspect.currentframe()
    fn_args = None
    while frame is not None:
        fn_args = frame.f_locals.get("fn_args", fn_args)
        frame = frame.f_back
    return _temporary_folder(str(getattr(fn_args, "serving_model_dir", "")))


@functools.cache
def _temporary_folder(output: str) -> str:
    return tempfile.mkdtemp(prefix="tfx-k8s-trainer-checkpoints-")
