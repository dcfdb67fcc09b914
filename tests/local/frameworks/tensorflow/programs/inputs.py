"""Programs that read their data in different ways, and must give the same numbers on any number of workers."""

import random

import numpy as np
import tensorflow as tf
from parts import (
    CLASSES,
    EYE,
    ROW_WEIGHTS,
    ZEROS,
    X,
    Y,
    batches,
    counter,
    dense,
    dice,
    embedding,
    fit,
    keras,
    scope,
    shared_folder,
    small,
)

from tfx_k8s_trainer import worker


def sums_before_the_strategy():
    mean = float(tf.reduce_mean(X))
    with scope():
        model = small(optimizer=keras.optimizers.Adam(0.05))
    rows = batches(X - mean, Y).repeat()
    return fit(model, rows, steps_per_epoch=6, validation_data=rows, validation_steps=2)


def own_multi_worker_strategy():
    is_alone = worker.context().world_size == 1  # unpatched, TensorFlow makes that strategy only first of all
    with scope() if is_alone else tf.distribute.MultiWorkerMirroredStrategy().scope():
        model = small()
    return fit(model, batches())


def arrays_with_a_validation_split():
    with scope():
        model = small(metrics=["mae"])
    return fit(model, X, Y, batch_size=10, shuffle=False, validation_split=0.25)


def short_last_batches():
    with scope():
        model = small(loss=lambda true, predicted: tf.reduce_mean((true - predicted) ** 2))
    trained = fit(model, batches(X[:49], Y[:49]), validation_data=batches(X[:21], Y[:21]))
    return *trained, model.evaluate(batches(X[:18], Y[:18]), verbose=0), model.predict(X[:33], batch_size=16, verbose=0)


def dataset_of_unknown_length():
    with scope():
        model = small()
    return fit(model, batches().unbatch().filter(lambda x, y: x[0] > -1).batch(16))


def generator():
    def rows():
        while True:
            yield X[:20], Y[:20]

    with scope():
        model = small()
    return fit(model, rows(), steps_per_epoch=3)


def dataset_that_the_program_distributes():
    strategy = tf.distribute.MirroredStrategy()
    with strategy.scope():
        model = small()
    return fit(model, strategy.experimental_distribute_dataset(batches().repeat()), steps_per_epoch=4)


def dataset_for_each_replica():
    def for_worker(place):
        size = place.get_per_replica_batch_size(12)
        shares = batches(X[:60], Y[:60], ROW_WEIGHTS[:60], size=size)
        own = shares.batch(place.num_replicas_in_sync // place.num_input_pipelines)
        return own.shard(place.num_input_pipelines, place.input_pipeline_id).unbatch().repeat()

    strategy = tf.distribute.MirroredStrategy()
    with strategy.scope():
        model = small(loss=dice, last=dense(1, "sigmoid"))
    return fit(model, strategy.distribute_datasets_from_function(for_worker), steps_per_epoch=5)


def seeded_shuffle():
    with scope():
        model = small()
    return fit(model, tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(64, seed=3).batch(16), epochs=3)


def unseeded_shuffles_read_each_row_once():
    class Loader(keras.utils.Sequence):
        order = np.random.permutation(64)  # noqa: NPY002

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return EYE[self.order[16 * index : 16 * index + 16]], ZEROS[:16]

        def on_epoch_end(self):
            self.order = random.SystemRandom().sample(range(64), 64)  # no seed reaches this

    rows = tf.data.Dataset.from_tensor_slices((EYE, ZEROS))
    in_a_function = tf.data.Dataset.range(1).flat_map(lambda _: rows.shuffle(64))
    racing = rows.batch(4).interleave(
        lambda *part: tf.data.Dataset.from_tensor_slices(part),
        cycle_length=4,
        num_parallel_calls=4,
        deterministic=False,
    )
    model = counter()
    counts = [fit(model, EYE, ZEROS, batch_size=16)[0]]
    inputs = [rows.shuffle(64).batch(16), in_a_function.batch(16), racing.batch(16), Loader()]
    return counts + [fit(model, data)[0] for data in inputs]


def unseeded_splits_hold_out_the_same_rows():
    orders = [
        np.random.default_rng().permutation(64),
        tf.random.shuffle(tf.range(64)).numpy(),
        [int(word) for word in {str(number) for number in range(64)}],
        random.sample(range(64), 64),
    ]
    counts = []
    for order in orders:
        [count, _] = fit(counter(), EYE[order[:48]], ZEROS[:48], batch_size=16, epochs=1)
        counts.append(count[order])
    return counts


def repeated_files_of_unequal_size():
    folder = shared_folder(f"files-{worker.context().rank}")
    for name, rows in {"a": range(8), "b": range(8, 16), "c": range(16, 64)}.items():
        (folder / name).write_text("".join(f"{row}\n" for row in rows))
    lines = tf.data.TextLineDataset([str(folder / name) for name in "abc"]).repeat()
    rows = lines.map(lambda line: (tf.one_hot(tf.strings.to_number(line, tf.int32), 64), [0.0])).batch(16)
    return fit(counter(), rows, steps_per_epoch=4)[:1]


def named_inputs_and_outputs():
    words = np.array(["a", "b", "c"])[CLASSES]
    with scope():
        inputs = {"x": keras.Input([3], name="x"), "word": keras.Input([1], name="word", dtype="string")}
        ids = keras.layers.StringLookup(vocabulary=["a", "b", "c"])(inputs["word"])
        hidden = keras.layers.Concatenate()([inputs["x"], keras.layers.Flatten()(embedding()(ids))])
        model = keras.Model(inputs, {"y": dense(1, name="y")(hidden), "kind": dense(3, name="kind")(hidden)})
        losses = {"y": "mse", "kind": keras.losses.SparseCategoricalCrossentropy(from_logits=True)}
        model.compile(keras.optimizers.Adam(0.05), losses)
    return fit(model, batches({"x": X, "word": words[:, None]}, {"y": Y, "kind": CLASSES}))


def sparse_and_ragged_inputs():
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.last = dense(1)

        def call(self, inputs):
            if not isinstance(inputs["sparse"], tf.SparseTensor):  # Keras 3 builds with dense stand-ins
                return self.last(tf.pad(inputs["sparse"], [[0, 0], [0, 1]]))
            sums = tf.reduce_sum(inputs["ragged"], axis=1)[:, None]
            return self.last(tf.concat([tf.reshape(tf.sparse.to_dense(inputs["sparse"]), [-1, 3]), sums], 1))

    def columns(x, lengths, y):
        return {"sparse": tf.sparse.from_dense(tf.nn.relu(x)), "ragged": tf.RaggedTensor.from_tensor(x, lengths)}, y

    rows = batches(X, CLASSES + 1, Y).map(columns)
    with scope():
        model = Model()
        model(next(iter(rows))[0])
        model.compile(keras.optimizers.SGD(0.1), "mse")
    return fit(model, rows)


def several_steps_per_execution():
    with scope():
        model = small(steps_per_execution=3)
    return fit(model, batches().repeat(), steps_per_epoch=6)


def one_batch_at_a_time():
    with scope():
        model = small()
    losses = [model.train_on_batch(X[:20], Y[:20]), model.train_on_batch(X[20:], Y[20:]), model.test_on_batch(X, Y)]
    return *losses, model.predict_on_batch(X[:5]), *model.get_weights()
