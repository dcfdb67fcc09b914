"""The SavedModel, for the TensorFlow examples."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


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
