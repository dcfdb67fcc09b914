"""TFRecords of tf.Example as a source of rows. Records stay encoded until a rank has picked its share."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np

from tfx_k8s_trainer.worker._input import tfrecord
from tfx_k8s_trainer.worker._input.layout import Arrays, DataError, Layout, Sample
from tfx_k8s_trainer.worker._input.order import Rows
from tfx_k8s_trainer.worker._input.tf_example import Examples

_ROW_OVERHEAD_BYTES = 64  # a bytes object, and its place in the arrays
# Decoded at a time: enough to spread the cost of a feature's calls, little enough that malloc reuses its memory.
_PIECE_BYTES = 600 << 10


def samples(path: str, names: Collection[str] | None) -> Iterator[Sample]:
    for records, lengths in tfrecord.read(path):
        try:
            examples = Examples(records)
            columns = {
                name: examples.column(name) if names is None or name in names else None for name in examples.names
            }
        except DataError as error:
            raise ValueError(f"{path}: {error}") from None
        yield Sample(path, len(records), int(lengths.sum()), columns)


def rows(path: str, layout: Layout) -> Iterator[Rows]:
    for records, lengths in tfrecord.read(path):
        paths = np.array([path], object).repeat(len(records))
        yield Rows({"record": np.fromiter(records, object, len(records)), "path": paths}, lengths + _ROW_OVERHEAD_BYTES)


def decode(block: Rows, layout: Layout) -> Arrays:
    records, paths = block.arrays["record"], block.arrays["path"]
    try:
        count = min(1 + int(block.sizes.sum()) // _PIECE_BYTES, len(block))
        pieces = [_decode(piece.tolist(), layout) for piece in np.array_split(records, count)]
    except DataError:
        for record, path in zip(records, paths):
            try:
                _decode([record], layout)
            except DataError as error:
                raise ValueError(f"{path}: {error}") from None
        raise
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}


def _decode(records: list[bytes], layout: Layout) -> Arrays:
    examples = Examples(records)
    for name in layout.unexpected(examples.names):
        if examples.column(name) is not None:
            layout.leave_out(name)
    columns = {
        name: examples.column(name, feature.dtype, likely_single=not feature.shape)
        for name, feature in layout.features.items()
    }
    return layout.fit(columns, len(records))
