"""The public functions that make the callbacks. A callback reports metrics, saves checkpoints, stops training at a
preemption and says where to resume.
"""

from __future__ import annotations

from typing import Any

from tfx_k8s_trainer.worker._callbacks.saves import Saves


def transformers_callback(every: float | str | None = None, *, every_steps: int | None = None, keep: int = 2) -> Any:
    """For `transformers.Trainer`. Pass its `checkpoint` to `train` as `resume_from_checkpoint`.

    The arguments are those of `Checkpoints`.
    """
    from tfx_k8s_trainer.worker._callbacks.for_transformers import Callback

    return Callback(Saves(every, every_steps=every_steps, keep=keep))


def lightning_callback(every: float | str | None = None, *, every_steps: int | None = None, keep: int = 2) -> Any:
    """For Lightning's Trainer. Pass its `checkpoint` to `fit` as `ckpt_path`, and its `step` to the data.

    The arguments are those of `Checkpoints`.
    """
    from tfx_k8s_trainer.worker._callbacks.for_lightning import Callback

    return Callback(Saves(every, every_steps=every_steps, keep=keep))


def keras_callback(
    model: Any, every: float | str | None = None, *, every_steps: int | None = None, keep: int = 2
) -> Any:
    """Restores a built and compiled model. Pass its `epoch` to `fit` as `initial_epoch`, and its `step` to the data.

    The other arguments are those of `Checkpoints`.
    """
    from tfx_k8s_trainer.worker._callbacks.for_keras import callback_for

    return callback_for(model, Saves(every, every_steps=every_steps, keep=keep))
