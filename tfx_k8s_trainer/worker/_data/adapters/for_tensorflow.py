"""Batches as a TensorFlow distributed dataset."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tfx_k8s_trainer.worker import _session
from tfx_k8s_trainer.worker._data.layout import Arrays
from tfx_k8s_trainer.worker._data.options import Options, check_divides
from tfx_k8s_trainer.worker._data.reader import Reader


def distribute(strategy: Any, options: Options, map_fn: Callable[[dict[str, Any]], Any] | None) -> Any:
    if isinstance(strategy, tf.distribute.ParameterServerStrategy):
        raise ValueError(
            "worker.tf_dataset reads in Python, which ParameterServerStrategy's workers do not run. Use tf.data there."
        )
    _session.note_batch_size(options.batch_size)
    check_divides(options.batch_size, strategy.num_replicas_in_sync, "replicas")
    reader = Reader(options)
    rows = options.batch_size // strategy.num_replicas_in_sync
    signature = {
        name: tf.TensorSpec((rows, *shape), tf.string if dtype.kind == "O" else tf.as_dtype(dtype))
        for name, (dtype, shape) in reader.signature().items()
    }

    def for_worker(place: Any) -> Any:
        def for_each_replica() -> Iterator[Arrays]:
            for share in reader.share(place.input_pipeline_id, place.num_input_pipelines):
                for start in range(0, options.batch_size // place.num_input_pipelines, rows):
                    yield {name: array[start : start + rows] for name, array in share.items()}

        dataset = tf.data.Dataset.from_generator(for_each_replica, output_signature=signature)
        dataset = dataset if map_fn is None else dataset.map(map_fn)
        if options.epochs is None:  # spares the workers a vote, at each step, on whether any has run out
            dataset = dataset.apply(tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY))
        return dataset.prefetch(2) if options.prefetch else dataset

    return strategy.distribute_datasets_from_function(for_worker)
