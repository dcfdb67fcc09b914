"""tf.train.Checkpoint. Every rank must take part in a save, so each writes to its own disk, and the chief's is kept."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfx_k8s_trainer import _storage
from tfx_k8s_trainer.worker._checkpoints import store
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
