"""Connects tf_keras's `Model` and its data handler to the group's steps, feed and saving."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import tf_keras
from tf_keras.src import losses
from tf_keras.src.distribute import distributed_file_utils
from tf_keras.src.engine import data_adapter
from tf_keras.src.layers.normalization import batch_normalization
from tf_keras.src.metrics import base_metric

from tfx_k8s_trainer._frameworks.tensorflow import (
    calls,
    feed,
    fit,
    inner_metrics,
    predicting,
    saving,
    seeds,
    steps,
    whole_batch,
    wide_outputs,
)
from tfx_k8s_trainer._frameworks.tensorflow.library import Library
from tfx_k8s_trainer._frameworks.tensorflow.patching import patch, replaced, require
from tfx_k8s_trainer._frameworks.tensorflow.strategy import spans_group


def _losses_and_metrics(model: Any) -> list[Any]:
    metrics = model.compiled_metrics
    return [model.compiled_loss._user_losses, metrics._user_metrics, metrics._user_weighted_metrics]


LIBRARY = Library(
    keras=tf_keras,
    batch_norm=batch_normalization.BatchNormalizationBase,
    converts_steps=True,
    added_losses=lambda layer: layer._eager_losses,
    losses_and_metrics=_losses_and_metrics,
    tensorflow_variable=lambda weight: weight,
)


def install() -> None:
    require(tf_keras.Model, "_flatten_layers", "_eager_losses")
    calls.install_for(LIBRARY)
    fit.install_for(LIBRARY)
    predicting.install_for(LIBRARY)
    wide_outputs.install(losses.LossFunctionWrapper, "call", "fn")
    wide_outputs.install(tf_keras.metrics.MeanMetricWrapper, "update_state", "_fn")
    inner_metrics.install(base_metric.Reduce)
    _use_the_feed()
    _use_the_steps("train", _shared(is_training=True))
    _use_the_steps("test", _shared(is_training=False))
    _use_the_steps("predict", _local)
    _write_once()


def _use_the_feed() -> None:
    parameters = ("strategy", "x", "steps_per_epoch", "class_weight", "distribute")

    @patch(data_adapter.DataHandler, "_configure_dataset_and_inferred_steps", takes=parameters)
    def configure(stock: Any, self: Any, strategy: Any, *arguments: Any) -> None:
        *others, distribute = arguments
        is_for_group = distribute and spans_group(strategy)
        stock(self, strategy, *others, distribute and not is_for_group)
        if is_for_group:
            self._dataset = feed.Feed(strategy, self._dataset, is_local=predicting.is_active())

    @patch(data_adapter, "single_batch_iterator", takes=("strategy",))
    def single_batch_iterator(stock: Any, strategy: Any, *args: Any, **kwargs: Any) -> Any:
        return stock(feed.Undistributed() if spans_group(strategy) else strategy, *args, **kwargs)

    @patch(data_adapter.TensorLikeDataAdapter, "__init__")
    def shuffle_alike(stock: Any, *args: Any, **kwargs: Any) -> None:
        with seeds.equal_on_all_ranks(True):  # one iterator serves all epochs, so a seed does not repeat them
            stock(*args, **kwargs)


def _use_the_steps(mode: str, make: Callable[[Any, Callable[[Any], Any]], Any]) -> None:
    @patch(tf_keras.Model, f"make_{mode}_function", takes=("force",))
    def make_function(stock: Any, self: Any, force: bool = False) -> Any:
        is_made = getattr(self, f"{mode}_function") is not None and not force
        if is_made or not spans_group(self.distribute_strategy):
            return stock(self, force)

        def counted_step(batch: Any) -> Any:
            results = getattr(self, f"{mode}_step")(batch)
            getattr(self, f"_{mode}_counter").assign_add(1)
            return results

        setattr(self, f"{mode}_function", make(self, counted_step))
        return getattr(self, f"{mode}_function")


def _shared(is_training: bool) -> Callable[[Any, Any], Any]:
    def make(model: Any, counted: Any) -> Any:
        step = steps.SharedStep(LIBRARY, model, counted, is_training=is_training)
        return lambda batches: step.run_several(batches, _steps_per_execution(model))

    return make


def _local(model: Any, counted: Any) -> Any:
    step = steps.LocalStep(LIBRARY, model, counted)
    return lambda batches: step.run_all(list(itertools.islice(batches, _steps_per_execution(model))))


def _steps_per_execution(model: Any) -> int:
    return 1 if model._steps_per_execution is None else int(model._steps_per_execution.numpy())


def _write_once() -> None:
    saving.install_for(LIBRARY)

    @patch(tf_keras.callbacks.ModelCheckpoint, "_save_model")
    def save_model(stock: Any, *args: Any, **kwargs: Any) -> None:
        """The other ranks would write to a folder that they delete, and never wait for the chief's file."""
        if whole_batch.has_replica_state():
            stock(*args, **kwargs)
            return
        real_path = replaced(distributed_file_utils, "write_filepath", lambda path, strategy: path)
        no_removal = replaced(distributed_file_utils, "remove_temp_dir_with_filepath", lambda path, strategy: None)
        with real_path, no_removal:
            stock(*args, **kwargs)
