"""The public functions that make the callbacks. A callback reports metrics, saves checkpoints, stops training at a
preemption and says where to resume.
"""

from __future__ import annotations

from typing import Any

from tfx_k8s_trainer.worker._callbacks.saves import Saves


def transformers_callback(
    every: float | str | None = None, *, every_steps: int | None = None, keep: int = 2, name: str | None = None
) -> Any:
    """For `transformers.Trainer`. Pass its `checkpoint` to `train` as `resume_from_checkpoint`.

    The arguments are those of `Checkpoints`.
    """
    from tfx_k8s_trainer.worker._callbacks.for_transformers import Callback

    return Callback(Saves(every, every_steps=every_steps, keep=keep, name=name))


def lightning_callback(
    every: float | str | None = None, *, every_steps: int | None = None, keep: int = 2, name: str | None = None
) -> Any:
    """For Lightning's Trainer. Pass its `checkpoint` to `fit` as `ckpt_path`.

    The arguments are those of `Checkpoints`.
    """
    from tfx_k8s_trainer.worker._callbacks.for_lightning import Callback

    return Callback(Saves(every, every_steps=every_steps, keep=keep, name=name))


def keras_callback(
    model: Any,
    every: float | str | None = None,
    *,
    every_steps: int | None = None,
    keep: int = 2,
    name: str | None = None,
) -> Any:
    """Restores a built and compiled model. A resumed `fit` reads the batches that were done again, without training.

    To spare that, give its `step` to our data as `start_step`. The other arguments are those of `Checkpoints`.
    """
    from tfx_k8s_trainer.worker._callbacks.for_keras import callback_for, library_of

    library_of(model)  # before the name is taken
    return callback_for(model, Saves(every, every_steps=every_steps, keep=keep, name=name))
