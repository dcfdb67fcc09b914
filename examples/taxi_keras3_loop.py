"""Data-parallel Keras 3, with a training loop of its own."""

from typing import Any

import keras
import tensorflow as tf
from taxi_saving import export
from taxi_settings import BATCH_SIZE, CHECKPOINT_STEPS, FEATURES, HIDDEN_UNITS, LEARNING_RATE

from tfx_k8s_trainer import worker


def run_fn(fn_args: Any) -> None:
    model = train(fn_args)
    if worker.context().is_chief:
        export(model, build_model, fn_args)


def build_model() -> keras.Model:
    return keras.Sequential([keras.Input([FEATURES]), keras.layers.Dense(HIDDEN_UNITS, "tanh"), keras.layers.Dense(1)])


def train(fn_args: Any) -> keras.Model:
    strategy = tf.distribute.MirroredStrategy()  # spans all workers
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = build_model()
        optimizer = keras.optimizers.Adam(LEARNING_RATE)
        optimizer.build(model.trainable_variables)
    checkpoints = worker.Checkpoints(every_steps=CHECKPOINT_STEPS)
    state, done = checkpoints.restore({each.path: each.value for each in [*model.weights, *optimizer.variables]})

    def learn(batch: dict[str, tf.Tensor]) -> tf.Tensor:
        with tf.GradientTape() as tape:
            losses = tf.nn.sigmoid_cross_entropy_with_logits(batch["big_tip"], model(batch["features"])[:, 0])
            loss = tf.reduce_sum(losses) / BATCH_SIZE  # the optimizer sums the replicas' gradients
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    def score(batch: dict[str, tf.Tensor]) -> tf.Tensor:
        correct = (model(batch["features"])[:, 0] > 0) == (batch["big_tip"] > 0)
        return tf.math.count_nonzero([correct & batch["_mask"], batch["_mask"]], axis=1, dtype=tf.float32)

    summed = tf.function(lambda function, batch: strategy.reduce("SUM", strategy.run(function, [batch]), axis=None))

    trips = worker.tf_dataset(strategy, fn_args.train_files, BATCH_SIZE, shuffle=True, epochs=None, start_step=done)
    for step, batch in zip(range(done + 1, fn_args.train_steps + 1), trips, strict=False):
        worker.report(step=step, loss=summed(learn, batch))
        checkpoints.step(step, state)

    held_out = worker.tf_dataset(strategy, fn_args.eval_files, BATCH_SIZE, drop_remainder=False)
    correct, rows = tf.add_n([summed(score, batch) for batch in held_out]).numpy()
    worker.report(eval_accuracy=correct / rows)
    return model
