"""The chaos run's network under TensorFlow's multi-worker strategy, with momentum and a decaying rate."""

import numpy as np
import tensorflow as tf

from training import BATCH_SIZE, DROPOUT, FEATURES, HIDDEN_UNITS


class Model:
    def __init__(self, seed, group):
        self._strategy = tf.distribute.MultiWorkerMirroredStrategy()
        self._draws = np.random.default_rng(seed)
        first_weights = np.random.default_rng(0).normal(0, 0.5, (FEATURES + 1, HIDDEN_UNITS))
        with self._strategy.scope():
            self._weights = tf.Variable(first_weights)
            self._momentum = tf.Variable(np.zeros_like(first_weights), trainable=False)
            self._rate = tf.Variable(0.02, dtype=tf.float64, trainable=False)

    def initial_state(self):
        return {"weights": self._weights, "momentum": self._momentum, "rate": self._rate, "draws": self._draws}

    def learn(self, state, batch):
        inputs = batch["x"] * (self._draws.random(FEATURES) > DROPOUT)
        return state, self._step(inputs.astype("float64"), batch["y"].astype("float64")).numpy()

    @tf.function
    def _step(self, inputs, labels):
        losses, gradients = self._strategy.run(self._loss_and_gradient, [inputs, labels])
        self._momentum.assign(0.9 * self._momentum + self._strategy.reduce("SUM", gradients, axis=None))
        self._weights.assign_sub(self._rate * self._momentum)
        self._rate.assign(self._rate * 0.999)
        return self._strategy.experimental_local_results(losses)[0]

    def _loss_and_gradient(self, inputs, labels):
        with tf.GradientTape() as tape:
            weights = tf.convert_to_tensor(self._weights)
            outputs = tf.linalg.matvec(tf.tanh(inputs @ weights[:FEATURES]), weights[FEATURES])
            loss = tf.reduce_sum((outputs - labels) ** 2) / BATCH_SIZE
        return loss, tape.gradient(loss, self._weights)

    def weights(self, state):
        return self._weights.numpy().ravel().tolist()
