"""Messages between the ranks' Python code, sent through TensorFlow's collectives.

Every exchange begins with a header of one size that names its topic. Ranks that have drifted apart, as when only the
chief evaluates, thus fail at once.
"""

from __future__ import annotations

import enum
import itertools
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import collective_ops

from tfx_k8s_trainer._frameworks.tensorflow import program
from tfx_k8s_trainer._protocol.causes import TaskError

_HEADER_NUMBERS = 3
_WORD_BYTES = 8  # collectives take no uint8
_GROUP_KEY = 1 << 30  # far from those of the strategies
_HEADER_KEY = 1  # with one key for all headers, TensorFlow need not ask the chief about each
_payload_keys = itertools.count(_HEADER_KEY + 1)


class Topic(enum.IntEnum):
    READING_A_BATCH = 1
    COMPARING_INPUT = 2
    REHEARSING_A_STEP = 3
    BEGINNING_FIT = 4
    ENDING_A_STEP = 5
    ENDING_AN_EPOCH = 6
    ENDING_FIT = 7

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


def exchange(topic: Topic, *numbers: int) -> list[list[int]]:
    """Each rank's numbers, in the order of the ranks."""
    header = np.zeros([1, _HEADER_NUMBERS], np.int64)
    header[0, : len(numbers) + 1] = [topic, *numbers]
    headers = _all_gather(header, _HEADER_KEY).tolist()
    for rank, (theirs, *_) in enumerate(headers):
        if theirs != topic:
            raise TaskError(
                "invalid",
                f"was {topic!s} while rank {rank} was {Topic(theirs)!s}",
                "Every rank must make the same calls of fit and evaluate, with the same numbers of steps and epochs.",
            )
    return [theirs[1 : len(numbers) + 1] for theirs in headers]


def any_rank(topic: Topic, is_true: bool) -> bool:
    return any(flag for [flag] in exchange(topic, bool(is_true)))


def from_each_rank(topic: Topic, value: Any) -> list[Any]:
    data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    longest = max(size for [size] in exchange(topic, len(data)))
    gathered = _all_gather(_words(data, longest)[np.newaxis], next(_payload_keys))
    return [pickle.loads(words) for words in gathered]


def from_chief(topic: Topic, value: Any) -> Any:
    me = program.current()
    data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL) if me.is_chief else b""
    [size], *_ = exchange(topic, len(data))
    words = _words(data, size)
    keys = (me.ranks, _GROUP_KEY, next(_payload_keys))
    with tf.device("CPU:0"):
        if me.is_chief:
            collective_ops.broadcast_send_v2(words, *keys)
            return value
        return pickle.loads(collective_ops.broadcast_recv_v2(words.shape, tf.int64, *keys).numpy())


def first_to_differ(values: Sequence[Any]) -> int | None:
    """The first rank whose value is not the chief's."""
    return next((rank for rank, value in enumerate(values) if value != values[0]), None)


def _words(data: bytes, size: int) -> Any:
    """Padded with zeros, which pickle does not read."""
    return np.frombuffer(data.ljust(size + -size % _WORD_BYTES, b"\0"), np.int64)


def _all_gather(array: Any, instance_key: int) -> Any:
    me = program.current()
    me.collectives += 1
    with tf.device("CPU:0"):
        return collective_ops.all_gather_v2(array, me.ranks, _GROUP_KEY, instance_key).numpy()
