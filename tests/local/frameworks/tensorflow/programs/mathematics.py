"""Programs that vary the model, the loss and the update, and must give the same numbers on any number of workers."""

import numpy as np
import tensorflow as tf
from parts import (
    CLASSES,
    IS_KERAS_3,
    ROW_WEIGHTS,
    TOKENS,
    X,
    Y,
    batches,
    dense,
    dice,
    embedding,
    fit,
    keras,
    scope,
    small,
)


def class_and_row_weights():
    with scope():
        model = small(last=dense(3, "softmax"), loss="sparse_categorical_crossentropy", weighted_metrics=["accuracy"])
    by_class = fit(model, X, CLASSES, batch_size=20, shuffle=False, class_weight={0: 1.0, 1: 3.0, 2: 0.5})
    return *by_class, *fit(model, batches(X, CLASSES, ROW_WEIGHTS, size=20))


def clipping():
    numbers = []
    for clip in ({"global_clipnorm": 0.5}, {"clipnorm": 0.3}, {"clipvalue": 0.2}):
        with scope():
            model = small(optimizer=keras.optimizers.SGD(0.1, **clip))
        numbers += fit(model, batches())
    return numbers


def weight_decay_and_averages():
    with scope():
        model = small(optimizer=keras.optimizers.AdamW(0.05, weight_decay=0.1, use_ema=True, ema_momentum=0.5))
    return fit(model, batches())


def loss_and_metrics_of_the_whole_batch():
    def spread(true, predicted):
        return tf.math.reduce_std(predicted)

    with scope():
        model = small(last=dense(1, "sigmoid"), loss=dice, metrics=[spread, keras.metrics.R2Score()])
    return fit(model, batches(), validation_data=batches(size=25))


def saturated_sigmoid():
    """Keras takes the loss from the logits behind the activation, where the probability has rounded to 1."""
    with scope():
        stretch = keras.layers.Rescaling(40.0)
        model = small(stretch, last=dense(1, "sigmoid"), loss="binary_crossentropy", metrics=[keras.metrics.AUC()])
    return [np.divide(model.evaluate(batches(X, (Y > 0).astype("float32")), verbose=0), 10)]


def masked_sequences():
    with scope():
        tokens = keras.Input([6], dtype="int64")
        model = keras.Model(tokens, dense(20, "softmax")(embedding(mask_zero=True)(tokens)))
        model.compile(keras.optimizers.SGD(0.5, clipnorm=0.1), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return fit(model, batches(TOKENS, (TOKENS * 7) % 20))


def wide_outputs():
    """These are not joined, if only stock losses and metrics read them."""

    def largest(true, predicted):
        return predicted[..., 50] / tf.reduce_max(predicted)

    labels = (TOKENS * 7) % 20
    weights = np.outer(ROW_WEIGHTS, np.ones(6, "float32"))
    ignoring = keras.losses.SparseCategoricalCrossentropy(ignore_class=7)
    numbers = []
    for loss, metric in (("sparse_categorical_crossentropy", "accuracy"), (ignoring, None), (ignoring, largest)):
        with scope():
            tokens = keras.Input([6], dtype="int64")
            model = keras.Model(tokens, dense(100, "softmax")(embedding(mask_zero=True)(tokens)))
            top = [keras.metrics.SparseTopKCategoricalAccuracy(30)]
            model.compile(keras.optimizers.SGD(0.5), loss, metrics=[metric] if metric else None, weighted_metrics=top)
        numbers += fit(model, batches(TOKENS, labels, weights, size=20), validation_data=batches(TOKENS, labels))
    with scope():
        model = small(last=dense(600), metrics=["mae"])
    return *numbers, *fit(model, batches(X, np.tile(X, 200)))


def regularizers_and_added_losses():
    class Penalties(keras.layers.Layer):
        def call(self, inputs):
            self.add_loss(tf.reduce_mean(inputs**2))
            self.add_loss(0.01 * tf.reduce_sum(tf.abs(inputs)))
            return inputs

    with scope():
        regularized = dense(5, kernel_regularizer="l2", activity_regularizer="l1")
        model = small(regularized, Penalties())
    return fit(model, batches(size=20), validation_data=batches(size=20))


def metrics_within_the_model_and_a_squeezed_output():
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.first = dense(4, "tanh")
            self.last = dense(1)
            self.mean = keras.metrics.Mean(name="mean_activity")
            self.sum = keras.metrics.Mean(name="summed_activity")

        def call(self, inputs):
            hidden = self.first(inputs)
            self.mean.update_state(tf.reduce_mean(hidden**2))
            self.sum.update_state(0.1 * tf.reduce_sum(hidden**2))
            outputs = self.last(hidden)
            return outputs[:, 0] if IS_KERAS_3 else tf.squeeze(outputs)

    with scope():
        model = Model()
        model.compile(keras.optimizers.SGD(0.1), "mse")
    return fit(model, batches(X[:45], Y[:45, 0], size=21))


def compiled_train_step():
    class Model(keras.Model):
        def train_step(self, data):
            return super().train_step(data)

        if IS_KERAS_3:  # tf_keras refuses this on one worker too
            train_step = tf.function(train_step)

    with scope():
        model = small(kind=Model)
    return fit(model, batches())


def synchronized_batch_norm():
    with scope():
        model = small(keras.layers.BatchNormalization(synchronized=True, momentum=0.5))
    return fit(model, batches(size=20), validation_data=batches())


def own_train_step():
    class Model(keras.Model):
        def train_step(self, data):
            x, y = data
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self(x) - y) ** 2)
            gradients, norm = tf.clip_by_global_norm(tape.gradient(loss, self.trainable_weights), 1.0)
            self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
            return {"error": loss, "norm": norm}

    with scope():
        model = small(kind=Model)
    return fit(model, batches(size=20))


def two_models_and_a_gradient_penalty():
    class Adversaries(keras.Model):
        def __init__(self):
            super().__init__()
            self.maker = keras.Sequential([keras.Input([3]), dense(3, "tanh")])
            self.critic = keras.Sequential([keras.Input([3]), dense(4, "tanh"), dense(1)])

        def call(self, inputs):
            return self.critic(self.maker(inputs))

        def train_step(self, data):
            real, _ = data
            with tf.GradientTape() as tape:
                made = self.maker(real * 2)
                with tf.GradientTape() as inner:
                    inner.watch(made)
                    scores = self.critic(made)
                penalty = tf.reduce_mean((tf.norm(inner.gradient(scores, made), axis=1) - 1) ** 2)
                loss = tf.reduce_mean(scores) - tf.reduce_mean(self.critic(real)) + penalty + tf.reduce_mean(made**2)
            self.optimizer.apply_gradients(
                zip(tape.gradient(loss, self.trainable_weights), self.trainable_weights, strict=True)
            )
            return {"score": loss}

    with scope():
        model = Adversaries()
        model(X)
        model.compile(keras.optimizers.SGD(0.1), "mse")
    return fit(model, batches(size=20))


def model_that_is_built_by_fit():
    with scope():
        model = keras.Sequential([dense(4, "tanh"), keras.layers.BatchNormalization(synchronized=True), dense(1)])
        model.compile(keras.optimizers.SGD(0.05), "mse")
    return fit(model, batches())


def recurrent_layers():
    with scope():
        tokens = keras.Input([6], dtype="int64")
        seeded = {"kernel_initializer": keras.initializers.GlorotUniform(1), "recurrent_initializer": "identity"}
        model = keras.Model(tokens, dense(1)(keras.layers.SimpleRNN(3, **seeded)(embedding(mask_zero=True)(tokens))))
        model.compile(keras.optimizers.SGD(0.1), "mse")
    return fit(model, batches(TOKENS, Y), epochs=1)


def run_eagerly():
    with scope():
        model = small(run_eagerly=True)
    return fit(model, batches(size=20), epochs=1)


def frozen_layers_then_fine_tuning():
    strategy = tf.distribute.MirroredStrategy()
    with strategy.scope():
        base = keras.Sequential([keras.Input([4]), dense(5), keras.layers.BatchNormalization()])
        base.trainable = False
        model = small(base)
    frozen = fit(model, batches())
    with strategy.scope():
        base.layers[0].trainable = True
        model.compile(keras.optimizers.SGD(0.01), "mse")
    return *frozen, *fit(model, batches())


def mixed_precision():
    """The losses to 0.01, as 16-bit sums depend on how the rows are grouped."""
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        with scope():
            scaled = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(0.1), initial_scale=1024.0)
            model = small(last=dense(1, dtype="float32"), optimizer=scaled)
        *_, losses = fit(model, batches())
    finally:
        keras.mixed_precision.set_global_policy("float32")
    return [np.divide(losses, 1000)]
