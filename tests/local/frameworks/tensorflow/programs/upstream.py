"""Faults of the unpatched libraries on two workers, one for each patch. Each returns whether its fault is there."""

import tensorflow as tf
from parts import EYE, IS_KERAS_3, ZEROS, X, Y, batches, keras, shared_folder, small

from tfx_k8s_trainer import worker

_STRATEGY = tf.distribute.MultiWorkerMirroredStrategy()


def _raises(action):
    try:
        action()
    except (ValueError, RuntimeError, tf.errors.OpError):
        return True
    return False


def _on_each_replica(function):
    """The results of all replicas, along the first axis."""
    return _STRATEGY.gather(tf.function(lambda: _STRATEGY.run(lambda: function()[None]))(), axis=0).numpy()


def _own(*values):
    return tf.gather(values, tf.distribute.get_replica_context().replica_id_in_sync_group)


def mirrored_strategy_stays_in_one_worker():
    return [tf.distribute.MirroredStrategy(["CPU:0"]).num_replicas_in_sync == 1]


def a_second_strategy_numbers_its_collectives_like_the_first():
    return [type(_STRATEGY)._collective_key_base == 0]


def one_file_cannot_be_dealt_out():
    path = shared_folder("file") / str(worker.context().rank)
    path.write_text("row\n" * 8)
    rows = tf.data.Dataset.list_files(str(path)).interleave(tf.data.TextLineDataset).batch(2)
    iterator = iter(_STRATEGY.experimental_distribute_dataset(rows))
    has_no_row = _raises(iterator._iterators[0].get_next_as_list)
    return [_STRATEGY.reduce("SUM", _STRATEGY.run(lambda: tf.constant(int(has_no_row))), axis=None) > 0]


def workers_shuffle_differently():
    order = tf.stack(list(tf.data.Dataset.range(64).shuffle(64)))
    first, second = _on_each_replica(lambda: order)
    return [(first != second).any()]


def replicas_draw_the_same_dropout_mask():
    keras.utils.set_random_seed(1)
    with _STRATEGY.scope():
        dropout = keras.layers.Dropout(0.5)
    first, second = _on_each_replica(lambda: dropout(tf.ones([1, 64]), training=True))
    return [(first == second).all()]


def fit_fails_or_a_short_batch_counts_wrongly():
    with _STRATEGY.scope():
        model = small(loss=lambda true, predicted: tf.reduce_sum(predicted) / tf.reduce_sum(true**2))
    if IS_KERAS_3:
        return [_raises(lambda: model.fit(batches(), verbose=0))]
    expected = float(tf.reduce_sum(model(X[:5])) / tf.reduce_sum(Y[:5] ** 2))
    return [abs(model.evaluate(batches(X[:5], Y[:5]), verbose=0) - expected) > 1e-3]


def gradients_are_of_one_share():
    with _STRATEGY.scope():
        weight = tf.Variable(1.0)

    def gradient():
        with tf.GradientTape() as tape:
            loss = weight * _own(1.0, 3.0)
        return tape.gradient(loss, weight)

    return [list(_on_each_replica(gradient)) == [1.0, 3.0]]


def metrics_of_equal_batches_are_added_up():
    with _STRATEGY.scope():
        metric = keras.metrics.Sum()
    _STRATEGY.run(lambda: metric.update_state(1.0))
    with _STRATEGY.scope():
        return [float(metric.result()) == 2]


def every_rank_writes_a_model_and_a_log():
    folder = shared_folder(f"written-{worker.context().rank}")
    with _STRATEGY.scope():
        model = small()
    model.save(str(folder / "model.keras"))
    logger = keras.callbacks.CSVLogger(folder / "log.csv")
    logger.set_model(model)
    logger.on_train_begin()
    logger.on_epoch_end(0, {"loss": 1.0})
    return [len(list(folder.iterdir())) == 2]


def arrays_are_shuffled_differently_or_cannot_be_predicted():
    with _STRATEGY.scope():
        model = keras.Sequential([keras.Input([64]), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
        model.compile(keras.optimizers.SGD(16.0), lambda _, predicted: -predicted[:, 0])
    if IS_KERAS_3:
        return [_raises(lambda: model.evaluate(EYE, ZEROS, verbose=0))]
    tf.random.set_seed(None)
    model.fit(EYE, ZEROS, batch_size=16, verbose=0)
    return [(model.get_weights()[0] != 1).any()]
