"""TensorFlow's format for `Checkpoints`, with tf.train.Checkpoint.

Every rank must take part in a save, so each writes to its own disk, and the chief's copy is kept.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfx_k8s_trainer import _storage
from tfx_k8s_trainer.worker._checkpoints import replicas, store
from tfx_k8s_trainer.worker._context import context


class Format:
    def save(self, folder: str, state: dict[str, Any]) -> Callable[[], object]:
        is_chief = context().is_chief
        # Parameter servers write their own variables, so there the files go straight to shared storage.
        draft = folder if '"ps"' in os.environ.get("TF_CONFIG", "") else tempfile.mkdtemp()
        tf.train.Checkpoint(**state).write(f"{draft}/state")

        def upload() -> None:
            try:
                _storage.copy_missing(draft, folder) if is_chief else None
            finally:
                shutil.rmtree(draft)

        return upload if draft != folder else lambda: None

    def restore(self, folder: str, state: dict[str, Any]) -> dict[str, Any]:
        if _storage.is_uri(folder) and not folder.startswith("gs://"):  # TensorFlow reads no other store
            # The copy stays: variables that are made later are restored then.
            _storage.copy_missing(folder, folder := tempfile.mkdtemp())
        try:
            tf.train.Checkpoint(**state).read(f"{folder}/state").expect_partial().assert_existing_objects_matched()
        except (AssertionError, ValueError) as error:
            raise store.MisfitError(str(error)[:500].rstrip(".")) from None
        return state

    def weights(self, state: dict[str, Any]) -> replicas.Weights:
        """The trainable variables. A bare scalar is trainable by default, and is more often a count or a score."""
        variables = [variable for part in tf.nest.flatten(state) for variable in _variables_of(part)]
        if any(hasattr(variable, "layout") for variable in variables):  # DTensor's
            return replicas.Weights({})
        # Numbered, as Keras's names repeat.
        trained = {
            f"variable {number} ({variable.name})": variable
            for number, variable in enumerate(variables)
            if variable.trainable
            and variable.dtype.is_floating
            and variable.shape.rank
            and variable.shape.is_fully_defined()
        }
        return replicas.Weights({name: _sample(variable) for name, variable in replicas.choose(trained).items()})


def _variables_of(part: Any) -> list[Any]:
    """Keras 3 wraps each of TensorFlow's variables in one of its own."""
    found = getattr(part, "trainable_variables", None) or [part]
    unwrapped = [it if isinstance(it, tf.Variable) else getattr(it, "_value", None) for it in found]
    return [it for it in unwrapped if isinstance(it, tf.Variable)]


def _sample(variable: Any) -> replicas.WeightSample:
    own = variable.values[0] if isinstance(variable, tf.distribute.DistributedValues) else variable
    values = own[replicas.middle_row(own.shape)].numpy().astype(float)
    return replicas.WeightSample(values.tolist(), own.dtype.size)
