"""What a whole run of a Keras program reports, and how it fails."""

import importlib
import logging

import pytest

from tests.local.frameworks.tensorflow import twins
from tests.support import functions
from tfx_k8s_trainer import TrainingError, worker


def run(root, function, *config, **args):
    env = {"TF_USE_LEGACY_KERAS": "0"}  # another test's imports may have set it
    return functions.run(root, function, *config, **{"framework": "tensorflow", "num_workers": 2, "env": env, **args})


def failure(root, function, *config, **args):
    with pytest.raises(TrainingError) as caught:
        run(root, function, *config, timeout="2m", **args)
    assert len(functions.record(root)["attempts"]) == 1
    return str(caught.value)


def constant_loss(library, has_strategy=True):
    """A function that returns a model whose loss is 1 on the batches that come with it. It travels by value."""

    def make():
        import contextlib

        import tensorflow as tf

        keras = importlib.import_module(library)
        with tf.distribute.MirroredStrategy().scope() if has_strategy else contextlib.nullcontext():
            model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1, kernel_initializer="zeros")])
            model.compile(keras.optimizers.SGD(0.0), "mse")
        return model, tf.data.Dataset.from_tensors((tf.ones([8, 2]), tf.ones([8, 1]))).repeat(5)

    return make


@pytest.mark.parametrize("library", twins.LIBRARIES)
def test_a_program_may_configure_and_compute_first_and_is_reported_on(tmp_path, caplog, library):
    make = constant_loss(library)

    def train():
        importlib.import_module(library)
        import tensorflow as tf

        tf.config.threading.set_inter_op_parallelism_threads(3)
        tf.config.set_visible_devices([], "GPU")
        tf.function(lambda: tf.constant(1) + 1)()
        model, rows = make()
        model.fit(rows, epochs=2, validation_data=rows, verbose=0)
        return model.distribute_strategy.num_replicas_in_sync

    with caplog.at_level(logging.INFO):
        result = run(tmp_path, train)

    assert result.value == 2
    assert result.metrics == {"loss": 1, "val_loss": 1}
    assert functions.record(tmp_path)["attempts"][0]["ranks"][0]["step"] == 10
    assert "fit: rank 1 of 2 trained on 40 of 80 rows" in caplog.text


def test_our_callback_records_the_loss_of_one_machine(tmp_path):
    make = constant_loss("tf_keras")

    def train():
        model, rows = make()
        losses = []
        keep = importlib.import_module("tf_keras").callbacks.LambdaCallback(
            on_batch_end=lambda _, logs: losses.append(logs["loss"])
        )
        model.fit(rows, callbacks=[worker.keras_callback(model, every_steps=2), keep], verbose=0)
        return losses

    result = run(tmp_path, train)
    assert (result.value, result.metrics) == ([1] * 5, {"loss": 1})


def test_each_run_draws_its_own_numbers(tmp_path):
    def draw():
        import random

        import numpy as np

        return [random.random(), np.random.random(), np.random.default_rng().random(), hash("text")]  # noqa: NPY002

    first, second = (run(tmp_path / name, draw).value for name in "ab")
    assert all(one != other for one, other in zip(first, second, strict=True))


def test_a_single_worker_is_not_patched(tmp_path):
    def look():
        import sys

        import keras
        import tensorflow as tf

        patches = [name for name in sys.modules if name.endswith((".tensorflow.strategy", ".tensorflow.for_keras"))]
        return [type(tf.distribute.MirroredStrategy()).__name__, keras.Model.fit.__code__.co_name == "patched", patches]

    assert run(tmp_path, look, num_workers=1).value == ["MirroredStrategy", False, []]


def test_a_fit_without_a_strategy_fails_before_its_first_step(tmp_path):
    make = constant_loss("keras", has_strategy=False)

    def train():
        model, rows = make()
        model.fit(rows.repeat(), steps_per_epoch=10**9, verbose=0)

    error = failure(tmp_path, train)
    assert "was not made in the scope of a strategy" in error
    assert "independent_ranks" in error


def test_different_data_fails_the_run_and_names_the_seed(tmp_path):
    make = constant_loss("keras")

    def train():
        model, rows = make()
        rank = float(worker.context().rank)
        model.fit(rows.map(lambda x, y: (x + rank, y)), verbose=0)

    assert "fixed seed" in failure(tmp_path, train)


def test_an_evaluation_by_the_chief_alone_fails_at_once(tmp_path):
    make = constant_loss("keras")

    def train():
        model, rows = make()
        model.fit(rows, verbose=0)
        if worker.context().is_chief:
            model.evaluate(rows, verbose=0)

    assert "returned" in failure(tmp_path, train)


def test_a_save_that_needs_all_ranks_fails_at_once_on_the_chief_alone(tmp_path):
    def train():
        import tensorflow as tf
        import tf_keras as keras

        strategy = tf.distribute.MirroredStrategy()
        with strategy.scope():
            model = keras.Sequential([keras.layers.BatchNormalization(input_shape=[2])])
        strategy.run(lambda: model(tf.ones([4, 2]), training=True))
        if worker.context().is_chief:
            model.save(worker.context().output_dir)

    assert "returned" in failure(tmp_path, train)


def test_a_keras_that_the_patches_do_not_fit_fails_clearly(tmp_path):
    make = constant_loss("tf_keras")

    def train():
        from tfx_k8s_trainer import _import_hooks

        def age():
            del importlib.import_module("tf_keras.src.engine.data_adapter").single_batch_iterator

        _import_hooks.after_import("tf_keras.src.engine.data_adapter", age)
        model, rows = make()
        model.fit(rows, verbose=0)

    error = failure(tmp_path, train)
    assert "has tf_keras 2." in error
    assert "has no single_batch_iterator" in error
    assert "Use TensorFlow 2.21" in error


def test_a_tensorflow_that_the_patches_do_not_fit_fails_clearly(tmp_path):
    def train():
        from tfx_k8s_trainer import _import_hooks

        name = "tensorflow.python.distribute.cross_device_utils"
        _import_hooks.after_import(
            name, lambda: delattr(importlib.import_module(name).CollectiveKeys, "get_instance_key")
        )
        importlib.import_module("tensorflow")

    assert "CollectiveKeys has no get_instance_key" in failure(tmp_path, train)


@pytest.mark.parametrize(("policy", "files"), [("FILE", "01"), ("OFF", "own")])
def test_input_that_the_program_divides_among_workers_is_all_trained_on(tmp_path, policy, files):
    for rank, rows in enumerate([range(20), range(20, 32)]):
        (tmp_path / str(rank)).write_text("".join(f"{row}\n" for row in rows))

    def train():
        import keras
        import tensorflow as tf

        with tf.distribute.MultiWorkerMirroredStrategy().scope():
            model = keras.Sequential([keras.Input([32]), keras.layers.Dense(1, kernel_initializer="zeros")])
            model.compile(keras.optimizers.SGD(1.0), lambda _, predicted: -tf.reduce_sum(predicted))
        options = tf.data.Options()
        options.experimental_distribute.auto_shard_policy = getattr(tf.data.experimental.AutoShardPolicy, policy)
        names = [worker.context().rank] if files == "own" else files
        lines = tf.data.Dataset.from_tensor_slices([f"{tmp_path}/{name}" for name in names]).flat_map(
            tf.data.TextLineDataset
        )
        rows = lines.map(lambda line: (tf.one_hot(tf.strings.to_number(line, tf.int32), 32), [0.0])).batch(8)
        model.fit(rows.with_options(options), epochs=2, verbose=0)
        return model.get_weights()[0].ravel().tolist()

    assert run(tmp_path / "root", train).value == [2] * 32
