"""A small training step in TensorFlow, which `stepping` runs."""

import tensorflow as tf

import stepping


def run_fn(fn_args):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        weights = tf.Variable(tf.ones((64, 1)), aggregation=tf.VariableAggregation.MEAN)

    def learn():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(tf.ones((8, 64)) @ weights))
        weights.assign_sub(0.01 * tape.gradient(loss, weights))

    stepping.drive(fn_args, tf.function(lambda: strategy.run(learn)))
