"""Programs whose numbers depend on random draws or on each replica's rows. All ranks must still hold one model."""

import os

import numpy as np
import tensorflow as tf
from parts import X, Y, batches, fit, keras, scope, small


def batch_norm():
    with scope():
        model = small(keras.layers.BatchNormalization(momentum=0.5))
    return *fit(model, batches(), validation_data=batches()), model.predict(X, verbose=0)


def unseeded_weights_and_dropout():
    with scope():
        model = small(keras.layers.Dense(8), keras.layers.Dropout(0.5))
    return fit(model, X, Y, batch_size=16)


def noise_in_the_model_and_in_the_step():
    class Sampling(keras.layers.Layer):
        def call(self, inputs):
            self.add_loss(tf.reduce_mean(inputs**2))
            return inputs + tf.random.normal(tf.shape(inputs))

    class Mixing(keras.Model):
        def train_step(self, data):
            weight = tf.random.uniform([])
            return super().train_step(tuple(weight * each + (1 - weight) * each[::-1] for each in data))

    with scope():
        model = small(Sampling(), kind=Mixing)
    return fit(model, batches())


def augmentation_keeps_rows_with_their_labels():
    """Returns the loss, which is zero if each row still has its own label, and whether epochs differ."""

    def augment(x, _):
        x = x + tf.random.normal(tf.shape(x))
        return x, tf.reduce_sum(x, 1, keepdims=True)

    def mean_label(true, predicted):
        return tf.reduce_mean(true)

    with scope():
        model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1, kernel_initializer="ones")])
        model.compile(keras.optimizers.SGD(0.01), "mse", metrics=[mean_label])
    history = model.fit(batches().map(augment, num_parallel_calls=4), epochs=2, verbose=0).history
    return max(history["loss"]), history["mean_label"][0] != history["mean_label"][1]


def parallel_input_with_tables_python_and_layers():
    table = keras.layers.IntegerLookup(vocabulary=[0, 1])
    noise = keras.layers.Dropout(0.1)

    def prepare(x, y):
        x += tf.cast(table(tf.cast(y > 0, tf.int64)), tf.float32) + tf.random.normal([])
        x += tf.numpy_function(lambda: np.float32(os.getpid() % 7), [], tf.float32)
        return noise(tf.ensure_shape(x, [None, 3]), training=True), y

    with scope():
        model = small()
    rows = batches().cache().shuffle(4).map(prepare, num_parallel_calls=tf.data.AUTOTUNE).prefetch(2)
    return fit(model, rows, validation_data=rows)


def generators_that_share_numpys_draws():
    def rows():
        while True:
            order = np.random.permutation(64)[:16]  # noqa: NPY002
            yield X[order], Y[order]

    with scope():
        model = small()
    first = fit(model, rows(), steps_per_epoch=3, validation_data=rows(), validation_steps=2)
    return *first, *fit(model, *next(rows()))


def different_dropout_masks():
    """Returns how many of 12 equal rows get different masks, when the program has set every seed."""

    class Model(keras.Model):
        def train_step(self, data):
            return {"dropped": self(data[0], training=True)}

    keras.utils.set_random_seed(1)
    masks = []
    with scope():
        inputs = keras.Input([64])
        model = Model(inputs, keras.layers.Dropout(0.5)(inputs))
        model.compile("sgd", "mse")
    keep = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: masks.extend(np.array(logs["dropped"])))
    model.fit(batches(np.ones((12, 64), "float32"), np.ones((12, 64), "float32")), callbacks=[keep], verbose=0)
    return [len({mask.tobytes() for mask in masks})]
