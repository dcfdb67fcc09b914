"""What else divides the batches, besides us: a DataLoader's workers, and libraries that shard by themselves."""

from __future__ import annotations

import inspect
import sys

# Accelerate's, which transformers.Trainer uses. They expect a dataset that has every rank's rows.
_SHARDING_CLASSES = {"DataLoaderDispatcher", "IterableDatasetShard"}
_SHARDING_MODULES = {"accelerate.data_loader", "transformers.trainer_pt_utils"}


def loader_worker() -> tuple[int, int]:
    """This process's number among a PyTorch DataLoader's workers, and their count."""
    torch_data = sys.modules.get("torch.utils.data")
    info = torch_data.get_worker_info() if torch_data else None
    return (info.id, info.num_workers) if info else (0, 1)


def is_sharded_by_caller() -> bool:
    """Such a library does not tell the dataset, but it is on the stack: also in a worker that it has forked."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") in _SHARDING_MODULES and any(
            kind.__name__ in _SHARDING_CLASSES for kind in type(frame.f_locals.get("self")).__mro__
        ):
            return True
        frame = frame.f_back
    return False
