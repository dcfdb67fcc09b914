"""The API for training code. It runs in a rank, and also under TFX's stock Trainer, as a group of one."""

from tfx_k8s_trainer.worker._callbacks.api import keras_callback, lightning_callback, transformers_callback
from tfx_k8s_trainer.worker._checkpoints.api import Checkpoints
from tfx_k8s_trainer.worker._context import Context, context
from tfx_k8s_trainer.worker._data.api import batches, jax_arrays, tf_dataset, torch_dataset
from tfx_k8s_trainer.worker._session import preempted, report

__all__ = [
    "Checkpoints",
    "Context",
    "batches",
    "context",
    "jax_arrays",
    "keras_callback",
    "lightning_callback",
    "preempted",
    "report",
    "tf_dataset",
    "torch_dataset",
    "transformers_callback",
]
