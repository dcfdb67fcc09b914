"""Looks into a tf.data pipeline without reading from it. The feed asks when two ranks' first batches differ."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any


def identity(dataset: Any) -> list[int]:
    """Equal for pipelines with the same operations, files, constants and seeds."""
    seeds = [int(getattr(part, name, 0)) for part in _parts(dataset) for name in ("_seed", "_seed2")]
    if has_generator(dataset):  # TensorFlow numbers Python functions as it meets them
        return seeds
    return [int(dataset.fingerprint()), *seeds]


def has_generator(dataset: Any) -> bool:
    graphs = [function.function.graph for part in _parts(dataset) for function in part._functions()]
    return any(operation.type == "GeneratorDataset" for graph in graphs for operation in graph.get_operations())


def _parts(dataset: Any) -> Iterator[Any]:
    yield dataset
    for source in dataset._inputs():
        yield from _parts(source)
