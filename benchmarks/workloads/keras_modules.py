"""Keras modules for one machine, written as TFX's own are: MirroredStrategy, TFRecords and `fit`."""

import importlib
import os
import time

import numpy as np

from tfx_k8s_trainer import worker

_VOCABULARY = 8000
_ROWS = 2048
_EPOCHS = 4
_INPUT_BATCHES = 100


def _images(keras):
    layers = [keras.Input([32 * 32 * 3]), keras.layers.Reshape([32, 32, 3])]
    for filters in (64, 128, 128):
        layers += [keras.layers.Conv2D(filters, 3, padding="same", activation="relu"), keras.layers.MaxPool2D()]
    return [*layers, keras.layers.Flatten(), keras.layers.Dense(10, "softmax")]


def _table(keras):
    hidden = [keras.layers.Dense(units, "relu") for units in (100, 70, 48, 34)]  # those of TFX's taxi module
    return [keras.Input([16]), *hidden, keras.layers.Dense(10, "softmax")]


def _text(keras):
    hidden = [keras.layers.Embedding(_VOCABULARY, 256), keras.layers.Dense(256, "relu")]
    return [keras.Input([32]), *hidden, keras.layers.Dense(_VOCABULARY, "softmax")]


# The layers, the numbers in a row, the labels of a row, and the batch.
MODULES = {"images": (_images, 32 * 32 * 3, (), 256), "table": (_table, 16, (), 40), "text": (_text, 32, (32,), 32)}


def write_examples(name, path):
    from tensorflow.core.example.example_pb2 import Example
    from tensorflow.python.lib.io.tf_record import TFRecordWriter

    _, width, label_shape, _ = MODULES[name]
    random = np.random.default_rng(0)
    with TFRecordWriter(path) as file:
        for _ in range(_ROWS):
            example = Example()
            example.features.feature["x"].float_list.value.extend(random.random(width))
            example.features.feature["y"].int64_list.value.extend(np.ravel(random.integers(0, 10, label_shape)))
            file.write(example.SerializeToString())


def train(config):
    """Returns the rows a second, and what part of that time the input alone takes."""
    core = config["cores"][worker.context().rank]
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), [core])
    import tensorflow as tf

    keras = importlib.import_module(config["library"])
    tf.config.threading.set_intra_op_parallelism_threads(1)
    strategy = getattr(tf.distribute, config["strategy"])()
    layers, width, label_shape, batch_size = MODULES[config["module"]]
    features = {"x": tf.io.FixedLenFeature([width], tf.float32), "y": tf.io.FixedLenFeature(label_shape, tf.int64)}
    rows = tf.data.experimental.make_batched_features_dataset(
        config["path"], batch_size, features, label_key="y", shuffle_buffer_size=_ROWS
    ).map(lambda columns, labels: (columns["x"], labels))
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    rows = rows.with_options(options)
    with strategy.scope():
        model = keras.Sequential(layers(keras))
        model.compile("adam", "sparse_categorical_crossentropy", metrics=["sparse_categorical_accuracy"])

    # Only the later epochs are timed. The first traces the step, and tf.data may take seconds to close an iterator.
    steps = config["steps"]
    ends = []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: ends.append(time.perf_counter()))
    model.fit(rows, steps_per_epoch=steps, epochs=_EPOCHS, callbacks=[clock], verbose=0)
    step_seconds = (ends[-1] - ends[0]) / (_EPOCHS - 1) / steps

    batches = iter(rows)
    next(batches)
    began = time.perf_counter()
    for _ in range(_INPUT_BATCHES):
        next(batches)
    input_seconds = (time.perf_counter() - began) / _INPUT_BATCHES
    return {"rows": batch_size / step_seconds, "input": input_seconds / step_seconds}
