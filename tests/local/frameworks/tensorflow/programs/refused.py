"""Programs that cannot give one machine's result on several workers."""

import os
import random

import numpy as np
import tensorflow as tf
from parts import X, Y, batches, fit, keras, scope, small

from tfx_k8s_trainer import worker


def _model():
    with scope():
        return small()


def generator_with_its_own_entropy():
    def rows():
        while True:
            order = random.SystemRandom().sample(range(64), 16)
            yield X[order], Y[order]

    return fit(_model(), rows(), steps_per_epoch=2)


def rows_chosen_by_rank():
    me = worker.context()
    return fit(_model(), batches().shard(me.world_size, me.rank))


def split_seeded_by_the_process():
    order = np.random.default_rng(os.getpid()).permutation(64)
    return fit(_model(), X[order[:48]], Y[order[:48]])


def shuffle_seeded_by_rank():
    return fit(_model(), batches().unbatch().shuffle(64, seed=worker.context().rank).batch(16))


def layer_that_mixes_rows():
    with scope():
        model = small(keras.layers.Lambda(lambda hidden: hidden - tf.reduce_mean(hidden, 0)), keras.layers.Dropout(0.1))
    return fit(model, batches())


def mixing_behind_weights_that_begin_at_zero():
    with scope():
        mixing = keras.layers.Lambda(lambda hidden: hidden - tf.reduce_mean(hidden, 0))
        model = small(mixing, last=keras.layers.Dense(1, kernel_initializer="zeros"))
    return fit(model, batches())


def layer_that_counts_rows():
    class Counting(keras.layers.Layer):
        def build(self, shape):
            self.seen = self.add_weight(name="seen", shape=[], initializer="zeros", trainable=False)

        def call(self, inputs):
            self.seen.assign_add(tf.cast(tf.shape(inputs)[0], tf.float32))
            return inputs

    with scope():
        model = small(Counting())
    return fit(model, batches())


def added_loss_of_the_whole_batch():
    class Spread(keras.layers.Layer):
        def call(self, inputs):
            self.add_loss(tf.math.reduce_std(inputs))
            return inputs

    with scope():
        model = small(Spread())
    return fit(model, batches())


def fixed_batch_size():
    with scope():
        model = small(keras.layers.Lambda(lambda hidden: tf.reshape(hidden, [16, 4])))
    return fit(model, batches())


def step_that_calls_only_layers():
    class Layered(keras.Model):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(self.layers[2](self.layers[1](data[0])))
            gradients = tape.gradient(loss, self.trainable_weights)
            self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
            return {"error": loss}

    with scope():
        model = small(kind=Layered)
    return fit(model, batches())


def jacobian_in_the_step():
    class Penalized(keras.Model):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                tape.watch(data[0])
                predicted = self(data[0])
            return {"slope": tf.reduce_mean(tape.batch_jacobian(predicted, data[0]))}

    with scope():
        model = small(kind=Penalized)
    return fit(model, batches())


def learning_rate_by_rank():
    by_rank = keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 / (1 + worker.context().rank))
    return fit(_model(), batches(), callbacks=[by_rank])


def steps_by_rank():
    return fit(_model(), batches().repeat(), steps_per_epoch=2 + worker.context().rank)
