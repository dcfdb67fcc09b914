"""Data-parallel `fit` with Keras 3, on its JAX backend."""

import os

os.environ["KERAS_BACKEND"] = "jax"

import tempfile
from collections.abc import Callable
from typing import Any

import jax
import keras
from taxi_settings import BATCH_SIZE, CHECKPOINT_STEPS, FEATURES, HIDDEN_UNITS, LEARNING_RATE

from tfx_k8s_trainer import worker


def run_fn(fn_args: Any) -> None:
    model = train(fn_args)
    # Saving is collective, so every rank does it.
    folder = fn_args.serving_model_dir if jax.process_index() == 0 else tempfile.mkdtemp()
    os.makedirs(folder, exist_ok=True)
    model.save(f"{folder}/model.keras")


def predict_fn(model_dir: str) -> Callable[[dict[str, Any]], jax.Array]:
    model = keras.saving.load_model(f"{model_dir}/model.keras")
    return lambda batch: jax.nn.sigmoid(model(batch["features"]))


def train(fn_args: Any) -> keras.Model:
    keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input([FEATURES]), keras.layers.Dense(HIDDEN_UNITS, "tanh"), keras.layers.Dense(1)])
    model.compile(
        optimizer=keras.optimizers.Adam(LEARNING_RATE),
        loss=keras.losses.BinaryCrossentropy(from_logits=True),
        metrics=[keras.metrics.BinaryAccuracy("accuracy", threshold=0.0)],
    )

    def trips(files: list[str], **options: Any) -> Any:
        batches = worker.batches(files, BATCH_SIZE, epochs=None, **options)
        return ((batch["features"], batch["big_tip"][:, None]) for batch in batches)

    progress = worker.keras_callback(model, every_steps=CHECKPOINT_STEPS)
    model.fit(
        trips(fn_args.train_files, shuffle=True, start_step=progress.step),
        steps_per_epoch=fn_args.train_steps,
        validation_data=trips(fn_args.eval_files),
        validation_steps=fn_args.eval_steps,
        callbacks=[progress],
        shuffle=False,
        verbose=0,
    )
    return model
