"""Importing this settles which Keras `tf.keras` is, as importing TFX does in the process of a stock Tuner.

Otherwise tensorflow_transform, once imported, turns it into Keras 2, whose models KerasTuner on Keras 3 refuses.
"""

from tfx_k8s_trainer._debug import swallowed

with swallowed(ImportError):  # KerasTuner also works without TensorFlow
    import tensorflow as tf

    tf.keras.Model  # noqa: B018
