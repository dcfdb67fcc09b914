"""Compares the ranks' weights at a save, and fails the step if they are not replicas of one model.

Checkpoints and the callbacks call it on every rank. It reads a few values of a few tensors, and costs one exchange
with the coordinator.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from tfx_k8s_trainer._protocol import causes
from tfx_k8s_trainer.worker import _session

_MAX_TENSORS = 32
_VALUES_PER_TENSOR = 8
# Relative to the largest value. Replicas on unlike processors drift apart by rounding.
_TOLERANCE = 1e-3
_TOLERANCE_OF_SHORT_FLOATS = 0.1
_SHARE_THAT_MAY_BE_BUFFERS = 0.75  # BatchNorm's statistics are at most two of a layer's three arrays


class WeightSample(NamedTuple):
    values: list[float]
    bytes_per_value: int


class Weights(NamedTuple):
    """Empty if the state is sharded."""

    samples: Mapping[str, WeightSample]
    may_hold_buffers: bool = False  # nothing says which arrays are trained, and others may rightly differ


def choose(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Tensors from all over the model, and the same ones on every rank."""
    names = [name for name in sorted(tensors) if 0 not in tuple(tensors[name].shape)]
    stride = max(1, math.ceil(len(names) / _MAX_TENSORS))
    return {name: tensors[name] for name in names[::stride]}


def middle_row(shape: Any) -> tuple[Any, ...]:
    """The index of the values to compare. The first row of an embedding is often padding, which never changes."""
    sizes = tuple(shape)
    return (*(size // 2 for size in sizes[:-1]), slice(_VALUES_PER_TENSOR)) if sizes else (None,)


def check(weights: Weights, step: int) -> None:
    """Never returns if the ranks' weights differ."""
    samples = weights.samples
    layout = zlib.crc32(repr([(name, len(sample.values)) for name, sample in samples.items()]).encode())
    values = [value if math.isfinite(value) else 0.0 for sample in samples.values() for value in sample.values]
    # The least of a number and of its negative give its range over the ranks.
    least = _session.all_reduce_mins("weights", [signed for it in (layout, *values) for signed in (it, -it)])
    ranges = iter([(low, -negative_high) for low, negative_high in zip(least[::2], least[1::2])])
    if next(ranges) != (layout, layout):  # the ranks hold different parts of the model
        return
    different, compared = [], 0
    for name, sample in samples.items():
        own_ranges = [next(ranges) for _ in sample.values]
        largest = max(max(abs(low), abs(high)) for low, high in own_ranges)
        tolerance = _TOLERANCE if sample.bytes_per_value >= 4 else _TOLERANCE_OF_SHORT_FLOATS
        compared += largest > 0
        if any(high - low > tolerance * largest for low, high in own_ranges):
            different.append(name)
    allowed = _SHARE_THAT_MAY_BE_BUFFERS * compared if weights.may_hold_buffers else 0
    if len(different) > allowed:
        evidence = f"has other weights than another rank at the save of step {step:,}, such as {different[0]}"
        cure = "Start all ranks from the same weights, and combine their gradients at each step."
        _session.current().fail(causes.trains_alone(evidence, cure))
