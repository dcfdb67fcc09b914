"""The callback for Lightning. Lightning writes a checkpoint to the worker's disk, and this stores it as one of ours."""

from __future__ import annotations

import importlib
import os
import signal
import sys
import tempfile
from typing import Any

from tfx_k8s_trainer.worker._callbacks import saves

# The library has two names, and a Trainer takes only callbacks of its own.
_HAS_OLD_NAME = "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules
_lightning: Any = importlib.import_module("pytorch_lightning" if _HAS_OLD_NAME else "lightning.pytorch")
_FILE = "last.ckpt"


class Callback(_lightning.Callback):  # type: ignore[misc]
    """Steps are batches here, as they are for the data. It saves only between the optimizer's steps."""

    def __init__(self, keeper: saves.Saves) -> None:
        folder, self.step = keeper.latest_folder()
        self.checkpoint = folder and os.path.join(folder, _FILE)
        self._saves, self._updates, self._on_sigterm = keeper, 0, signal.getsignal(signal.SIGTERM)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        cure = "Give its Trainer num_nodes=worker.context().num_workers, devices=worker.context().ranks_per_worker."
        saves.check_group("Lightning", trainer.world_size, cure)
        cure = "Call trainer.fit(..., ckpt_path=callback.checkpoint)."
        saves.check_resumed(str(trainer.ckpt_path) == self.checkpoint, self.step, cure)
        if isinstance(trainer.strategy.checkpoint_io, _lightning.plugins.AsyncCheckpointIO):
            raise ValueError("With AsyncCheckpointIO, nothing says when a checkpoint is whole. Leave that plugin out.")
        self._updates = trainer.global_step
        signal.signal(signal.SIGTERM, self._on_sigterm)  # Lightning's handler would leave before the agreed step

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int) -> None:
        if trainer.global_step == self._updates:
            return
        self._updates, step = trainer.global_step, trainer.fit_loop.total_batch_idx + 1
        is_wanted = self._saves.wants_one(step)
        if trainer.global_step % max(1, trainer.log_every_n_steps) == 0:  # reading a metric waits for the device
            saves.report(trainer.callback_metrics)
        if is_wanted:
            self._saves.wait()
            draft = trainer.strategy.broadcast(tempfile.mkdtemp() if trainer.is_global_zero else None)
            trainer.save_checkpoint(os.path.join(draft, _FILE))
            self._saves.save(step, saves.Draft(draft, model=trainer.strategy.model))
        self._saves.stop_if_asked()

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        saves.report(trainer.callback_metrics)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if not trainer.sanity_checking:
            saves.report(trainer.callback_metrics)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._saves.wait()
