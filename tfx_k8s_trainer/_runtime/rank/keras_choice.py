"""Gives a TFX step's module the `tf.keras` that it has under TFX's own executor. The fork server calls it.

TensorFlow chooses a Keras when `tf.keras` is first used, and importing tensorflow_transform turns that choice to
tf_keras. In the pipeline's process TFX has used it before, so there it stays Keras 3.
"""

from __future__ import annotations

from tfx_k8s_trainer import _import_hooks


def keep_keras_3() -> None:
    _import_hooks.before_import("tensorflow_transform.keras_lib", _choose_now)


def _choose_now() -> None:
    import tensorflow as tf

    tf.keras.Model  # noqa: B018
