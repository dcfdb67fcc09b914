"""Data and models for the one-machine Keras programs beside this file, and the function that runs them in a rank."""

import importlib
import json
import os
import traceback
from pathlib import Path

import numpy as np
import tensorflow as tf

from tfx_k8s_trainer import worker

keras = importlib.import_module(os.environ["KERAS_LIBRARY"])
IS_KERAS_3 = keras.__name__ == "keras"
WEIGHTS = "weights.h5" if IS_KERAS_3 else "h5"

_random = np.random.default_rng(0)
X = _random.normal(size=(64, 3)).astype("float32")
Y = X.sum(1, keepdims=True) + _random.normal(size=(64, 1)).astype("float32")
CLASSES = (Y[:, 0] > 0).astype("int64") + (Y[:, 0] > 1.5)
ROW_WEIGHTS = _random.uniform(0, 2, 64).astype("float32")
TOKENS = _random.integers(1, 20, (64, 6)) * (np.arange(6) < _random.integers(1, 7, (64, 1)))  # padded with zeros
EYE = np.eye(64, dtype="float32")
ZEROS = np.zeros((64, 1), "float32")


def scope():
    return tf.distribute.MirroredStrategy().scope()


def dense(units, activation=None, **options):
    return keras.layers.Dense(units, activation, kernel_initializer=keras.initializers.GlorotUniform(units), **options)


def embedding(**options):
    return keras.layers.Embedding(20, 4, embeddings_initializer=keras.initializers.RandomNormal(0, 1, 1), **options)


def dice(true, predicted):
    true = tf.cast(true > 1, tf.float32)
    return 1 - 2 * tf.reduce_sum(true * predicted) / tf.reduce_sum(true + predicted)


def small(*middle, last=None, kind=None, optimizer=None, loss="mse", **options):
    """Call it in a scope."""
    inputs = keras.Input([3])
    hidden = dense(4, "tanh")(inputs)
    for layer in middle:
        hidden = layer(hidden)
    model = (kind or keras.Model)(inputs, (last or dense(1))(hidden))
    model.compile(optimizer or keras.optimizers.SGD(0.1), loss, **options)
    return model


def counter():
    """Trained on rows of EYE in batches of 16, weight i counts how often row i came, in whatever order."""
    with scope():
        model = keras.Sequential([keras.Input([64]), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
        model.compile(keras.optimizers.SGD(16.0), lambda _, predicted: -predicted[:, 0])
    return model


def batches(*columns, size=16):
    return tf.data.Dataset.from_tensor_slices(columns or (X, Y)).batch(size)


def fit(model, *data, epochs=2, **options):
    history = model.fit(*data, epochs=epochs, verbose=0, **options).history
    return [*model.get_weights(), *(history[name] for name in sorted(history))]


def shared_folder(name):
    folder = Path(worker.context().output_dir, name)
    folder.mkdir(exist_ok=True)
    return folder


def run_all(names):
    """Runs these functions, each named with its module, and writes what each returned or raised."""
    outcomes = {}
    for name in names:
        module, function = name.split(".")
        program = getattr(importlib.import_module(module), function)
        keras.backend.clear_session()
        try:
            outcomes[name] = [float(number) for result in program() for number in np.ravel(result)]
        except Exception as error:
            traceback.print_exc()
            outcomes[name] = f"{type(error).__name__}: {error}"
    Path(worker.context().output_dir, f"rank-{worker.context().rank}.json").write_text(json.dumps(outcomes))
