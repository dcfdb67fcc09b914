"""Data-parallel `fit` with tf_keras, which resumes from a checkpoint and reads only its own share of the input."""

from typing import Any

import tensorflow as tf
import tf_keras
from taxi_saving import export
from taxi_settings import BATCH_SIZE, CHECKPOINT_STEPS, FEATURES, HIDDEN_UNITS, LEARNING_RATE

from tfx_k8s_trainer import worker


def run_fn(fn_args: Any) -> None:
    model = train(fn_args)
    if worker.context().is_chief:
        export(model, build_model, fn_args)


def build_model() -> tf_keras.Model:
    hidden = tf_keras.layers.Dense(HIDDEN_UNITS, "tanh", input_shape=[FEATURES])
    return tf_keras.Sequential([hidden, tf_keras.layers.Dense(1)])


def compiled_model() -> tf_keras.Model:
    tf_keras.utils.set_random_seed(0)
    model = build_model()
    model.compile(
        optimizer=tf_keras.optimizers.Adam(LEARNING_RATE),
        loss=tf_keras.losses.BinaryCrossentropy(from_logits=True),
        metrics=[tf_keras.metrics.BinaryAccuracy("accuracy", threshold=0.0)],
    )
    model.optimizer.build(model.trainable_variables)
    return model


def inputs_and_label(batch: dict[str, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
    return batch["features"], batch["big_tip"][:, None]


def train(fn_args: Any) -> tf_keras.Model:
    strategy = tf.distribute.MirroredStrategy()  # spans all workers
    with strategy.scope():
        model = compiled_model()

    progress = worker.keras_callback(model, every_steps=CHECKPOINT_STEPS)
    trips = worker.tf_dataset(
        strategy, fn_args.train_files, BATCH_SIZE, inputs_and_label, shuffle=True, epochs=None, start_step=progress.step
    )
    model.fit(trips, steps_per_epoch=fn_args.train_steps, callbacks=[progress], verbose=0)

    held_out = worker.tf_dataset(strategy, fn_args.eval_files, BATCH_SIZE, inputs_and_label, epochs=None)
    _, accuracy = model.evaluate(held_out, steps=fn_args.eval_steps, verbose=0)
    worker.report(eval_accuracy=accuracy)
    return model
