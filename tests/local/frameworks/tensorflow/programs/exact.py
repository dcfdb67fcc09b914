"""Programs for one machine that must give the same numbers on any number of workers."""

import collections
import csv
import random
import tempfile
import time

import numpy as np
import tensorflow as tf
from parts import (
    CLASSES,
    EYE,
    ROW_WEIGHTS,
    TOKENS,
    WEIGHTS,
    ZEROS,
    X,
    Y,
    batches,
    counter,
    dense,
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
        model = small(loss=_dice, last=dense(1, "sigmoid"))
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


def _dice(true, predicted):
    true = tf.cast(true > 1, tf.float32)
    return 1 - 2 * tf.reduce_sum(true * predicted) / tf.reduce_sum(true + predicted)


def loss_and_metrics_of_the_whole_batch():
    def spread(true, predicted):
        return tf.math.reduce_std(predicted)

    with scope():
        model = small(last=dense(1, "sigmoid"), loss=_dice, metrics=[spread, keras.metrics.R2Score()])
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


def several_steps_per_execution():
    with scope():
        model = small(steps_per_execution=3)
    return fit(model, batches().repeat(), steps_per_epoch=6)


def run_eagerly():
    with scope():
        model = small(run_eagerly=True)
    return fit(model, batches(size=20), epochs=1)


def one_batch_at_a_time():
    with scope():
        model = small()
    losses = [model.train_on_batch(X[:20], Y[:20]), model.train_on_batch(X[20:], Y[20:]), model.test_on_batch(X, Y)]
    return *losses, model.predict_on_batch(X[:5]), *model.get_weights()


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


def best_of_each_fold():
    class SlowChief(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            time.sleep(0.5 if worker.context().is_chief else 0)

    numbers = []
    with tempfile.TemporaryDirectory() as own_folder:
        for folder, labels in ((shared_folder("folds"), Y), (own_folder, -Y)):  # the last epoch is best, then the first
            with scope():
                model = small()
            path = f"{folder}/best.{WEIGHTS}"
            callbacks = [
                SlowChief(),
                keras.callbacks.ModelCheckpoint(path, save_best_only=True, save_weights_only=True),
                keras.callbacks.ReduceLROnPlateau(patience=1),
                keras.callbacks.EarlyStopping(patience=2),
            ]
            numbers += fit(model, batches(), epochs=4, validation_data=batches(X, labels), callbacks=callbacks)
            model.load_weights(path)
            numbers += model.get_weights()
    return numbers


def logs_are_written_once():
    folder = shared_folder("logs")
    with scope():
        model = small()
    callbacks = [
        keras.callbacks.CSVLogger(folder / "log.csv", append=True),
        keras.callbacks.TensorBoard(str(folder), histogram_freq=1),
        keras.callbacks.TerminateOnNaN(),
        keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 / (epoch + 1)),
    ]
    fit(model, batches(), epochs=3, callbacks=callbacks)
    with open(folder / "log.csv") as file:
        losses = [float(row["loss"]) for row in csv.DictReader(file)]
    return losses, len(list(folder.glob("train/events.*"))), len(list(folder.iterdir()))


def a_model_is_saved_once():
    writes = shared_folder("writes")

    class Counted(keras.layers.Identity):
        def save_own_variables(self, store):
            tempfile.NamedTemporaryFile(dir=writes, delete=False).close()

    with scope():
        model = small(Counted())
    fit(model, batches())
    path = str(shared_folder("saved") / "model.keras")
    model.save(path)
    loaded = keras.models.load_model(path, custom_objects={"Counted": Counted})
    return loaded(X[:4]), len(list(writes.iterdir()))


def export():
    with scope():
        model = small(keras.layers.BatchNormalization(synchronized=True), metrics=["mae"])
    fit(model, batches())
    folder = shared_folder("exported")
    model.export(str(folder / "keras"))
    serve = tf.function(lambda x: model(x, training=False), input_signature=[tf.TensorSpec([None, 3])])
    tf.saved_model.save(model, str(folder / "tensorflow"), signatures=serve)
    exported = tf.saved_model.load(str(folder / "keras"))
    saved = tf.saved_model.load(str(folder / "tensorflow"))
    return exported.serve(X[:4]), *saved.signatures["serving_default"](tf.constant(X[:4])).values()


def only_the_chief_predicts_and_saves():
    with scope():
        model = small(keras.layers.BatchNormalization(synchronized=True), metrics=["mae"])
    path = str(shared_folder("chief") / "model.keras")
    callbacks = [keras.callbacks.ModelCheckpoint(path)] if worker.context().is_chief else []
    fit(model, batches(), callbacks=callbacks)
    if worker.context().is_chief:
        model.predict(X, verbose=0)
        tf.saved_model.save(model, str(shared_folder("chief") / "saved"))
    return fit(model, batches())


def a_callback_stops_one_rank():
    calls = collections.Counter()
    last_rank = worker.context().rank == worker.context().world_size - 1

    def stop(name, count):
        calls[name] += 1
        if last_rank and calls[name] == count:
            model.stop_training = True

    with scope():
        model = small()
    at_a_step = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: stop("step", 6))
    at_an_epoch = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: stop("epoch", 2))
    first = fit(model, batches(), epochs=5, validation_data=batches(), callbacks=[at_a_step])
    return *first, *fit(model, batches(), epochs=5, callbacks=[at_an_epoch])


def backup_and_restore():
    class Crash(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs):
            if epoch == 2:
                raise ZeroDivisionError

    def train(*callbacks):
        with scope():
            model = small(optimizer=keras.optimizers.SGD(0.1, momentum=0.5))
        backup = keras.callbacks.BackupAndRestore(str(shared_folder("backup") / "files"))
        return fit(model, batches(), epochs=4, callbacks=[backup, *callbacks])

    try:
        train(Crash())
    except ZeroDivisionError:
        return train()
    raise AssertionError


def mixed_precision():
    """Only the first loss, and roughly: 16-bit sums depend on how the rows are grouped."""
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        with scope():
            model = small(last=dense(1, dtype="float32"))
        *_, losses = fit(model, batches())
    finally:
        keras.mixed_precision.set_global_policy("float32")
    return [np.divide(losses, 1000)]
