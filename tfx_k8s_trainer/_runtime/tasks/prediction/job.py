"""Reads one rank's shards, passes them to the predictors, and writes the results.

Each finished shard is a file in the run folder, so a later attempt does only the others.
"""

from __future__ import annotations

import gzip
import zlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from tfx_k8s_trainer import _storage
from tfx_k8s_trainer._protocol.causes import TaskError
from tfx_k8s_trainer._runtime.tasks.prediction import STEPS, Request, shards
from tfx_k8s_trainer._runtime.tasks.prediction.predictor import Predictor
from tfx_k8s_trainer.worker import _session
from tfx_k8s_trainer.worker._context import context
from tfx_k8s_trainer.worker._data.blocks import Part
from tfx_k8s_trainer.worker._data.formats import example_encoding, tfrecord
from tfx_k8s_trainer.worker._data.layout import Column, DataError
from tfx_k8s_trainer.worker._data.table import Table

_VERSION = "v1"  # of the finished shards


class _Shard(NamedTuple):
    split: str
    table: Table
    rows: range

    @property
    def kept_as(self) -> str:
        """Says exactly which rows of which files it has, so that no other can be taken for it."""
        return f"{_VERSION}/{self.split}-{self.table.identity}/{self.rows.start}-{self.rows.stop}"

    @property
    def published_as(self) -> str:
        return f"Split-{self.split}/rows-{self.rows.start:012}.gz"


def run(request: Request, predict_fn: Callable[[str], Any], folder: str) -> dict[str, int] | None:
    """Returns what the whole group's output holds."""
    me = context()
    tables = {split: Table(files, request.features, request.columns) for split, files in request.splits.items()}
    everything = [
        _Shard(split, table, rows)
        for split, table in tables.items()
        for rows in shards.cut(table.rows, table.row_bytes, request.batch_size)
    ]
    stored = set(_storage.list_files(folder))
    finished = _agreed({shard.kept_as for shard in everything} & stored)
    own = shards.share([shard for shard in everything if shard.kept_as not in finished], me.rank, me.world_size)
    unfinished = [shard for shard in own if shard.kept_as not in stored]

    predictors = [Predictor(predict_fn, model) for model in request.models] if unfinished else []
    for done, shard in enumerate(unfinished):
        _session.report(STEPS - int(STEPS * (1 - len(finished) / len(everything)) * (1 - done / len(unfinished))))
        if _session.must_stop():
            return None
        _storage.write(_storage.join(folder, shard.kept_as), _predict(shard, predictors, request))
    _session.report(STEPS)

    earlier = shards.share([shard for shard in everything if shard.kept_as in finished], me.rank, me.world_size)
    _publish({shard.kept_as: shard.published_as for shard in (*earlier, *own)}, folder)
    return {"files": len(everything), "rows": sum(table.rows for table in tables.values())}


def _agreed(finished: set[str]) -> set[str]:
    """Ranks must deal out the same list. A listing can lag; then they deal out all, and each skips what it sees."""
    mark = zlib.crc32("\n".join(sorted(finished)).encode())
    return (
        finished
        if _session.all_reduce_min("finished", mark) == -_session.all_reduce_min("finished too", -mark)
        else set()
    )


def _publish(names: Mapping[str, str], folder: str) -> None:
    """As copies, because this attempt may yet fail."""
    output_dir = context().output_dir

    def copy(name: str) -> None:
        _storage.copy(_storage.join(folder, name), _storage.join(output_dir, names[name]))
        _session.note_progress()

    _storage.for_each(copy, list(names))


def _predict(shard: _Shard, predictors: list[Predictor], request: Request) -> bytes:
    table, copied, predicted = shard.table, [], []
    parts, taken = table.read(shard.rows), set[str]()
    for part in parts:
        columns = table.columns(part)
        _check_values(table, part, columns, request.required)
        copied += _encoded(columns, part.stop - part.start)
        taken.update(columns)
    for rows, batch in table.batches(parts, request.batch_size):
        columns = {}
        for predictor in predictors:  # each with a batch of its own, which it may change
            columns.update(predictor({name: array.copy() for name, array in batch.items()}, rows))
        if clash := sorted(taken & columns.keys()):
            cure = "Return {name: array} with another name, or leave that column out of columns."
            raise TaskError("invalid", f"got a prediction named {clash[0]!r}, as is a column of the data", cure)
        predicted += _encoded(columns, rows)
        _session.note_progress()
    records = [example_encoding.example(left + right) for left, right in zip(copied, predicted)]
    return gzip.compress(tfrecord.framed(records), compresslevel=1, mtime=0)


def _check_values(table: Table, part: Part, columns: Mapping[str, Column], required: Collection[str]) -> None:
    for name in required:
        if name not in columns or not columns[name].levels[0].all():
            place = table.place(part, int(columns[name].levels[0].argmin()) if name in columns else 0)
            cure = "Every row needs its label and its weight. Fill them in, or leave such rows out of the split."
            raise TaskError("invalid", f"found no {name!r} in {place}", cure)


def _encoded(columns: Mapping[str, Column], rows: int) -> list[bytes]:
    try:
        return example_encoding.features(columns, rows)
    except DataError as error:
        raise TaskError("invalid", "cannot write its Examples", str(error)) from None
