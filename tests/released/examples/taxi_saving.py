"""Checkpoints and the SavedModel, for the TensorFlow examples."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfx_k8s_trainer import worker


class Checkpoints:
    """Restores the latest checkpoint on every rank, and lets the chief alone write new ones.

    It holds only weights and optimizer state: reading a metric's variables would need all ranks.
    """

    def __init__(self, variables: Sequence[Any]) -> None:
        checkpoint = tf.train.Checkpoint(variables=list(variables))
        checkpoint.save_counter.assign(0)  # makes it on all ranks; at the first save the chief would be alone
        self._manager = tf.train.CheckpointManager(checkpoint, worker.context().checkpoint_dir, max_to_keep=2)
        if self._manager.latest_checkpoint:
            checkpoint.restore(self._manager.latest_checkpoint).assert_existing_objects_matched()

    def save(self, step: int) -> None:
        if worker.context().is_chief:
            self._manager.save(step)


def export(trained: Any, build_model: Callable[[], Any], fn_args: Any) -> None:
    """Saves a model that takes raw tf.Examples. A copy outside the strategy needs no other rank to save it."""
    import tensorflow_transform as tft  # slow to import, and only the chief gets here

    transform_output = tft.TFTransformOutput(fn_args.transform_output)
    module = tf.Module()
    module.transform = transform_output.transform_features_layer()
    module.model = build_model()
    module.model.set_weights(trained.get_weights())

    def transform(examples: tf.Tensor) -> Any:
        return module.transform(tf.io.parse_example(examples, transform_output.raw_feature_spec()))

    def predict(examples: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"probability": tf.sigmoid(module.model(transform(examples)["features"]))}

    examples = [tf.TensorSpec([None], tf.string, name="examples")]
    signatures = {
        "serving_default": tf.function(predict, input_signature=examples),
        "transform": tf.function(transform, input_signature=examples),  # gives the Evaluator its label
    }
    tf.saved_model.save(module, fn_args.serving_model_dir, signatures)
