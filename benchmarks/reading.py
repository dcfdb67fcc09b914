"""Rows a second of `worker.batches` against tf.data, and its memory at ten times the data.

Both read the same files into the same dense arrays, on one core, shuffling as much data at a time.
"""

from __future__ import annotations

import csv
import functools
import importlib.resources
import itertools
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from tfx_k8s_trainer import worker

BATCH_SIZE = 256
SHUFFLE_MB = 32
Row = dict[str, list[Any]]


def _taxi_trips() -> Iterator[Row]:
    """As ExampleGen writes them: 18 single values of three types, some missing."""
    with (importlib.resources.files("tfx") / "examples/chicago_taxi_pipeline/data/simple/data.csv").open() as file:
        trips = list(csv.DictReader(file))

    def typed(name: str, text: str) -> Any:
        if name in ("company", "payment_type"):
            return text.encode()
        return float(text) if name in ("fare", "tips", "trip_miles") or name.endswith("itude") else int(text)

    while True:
        for trip in trips:
            yield {name: [typed(name, text)] if text else [] for name, text in trip.items()}


def _vectors() -> Iterator[Row]:
    """As Transform often writes them: a vector and a label."""
    while True:
        yield {"features": [random.choice((0.0, 0.0, random.random())) for _ in range(50)], "label": [1]}


def _tokens() -> Iterator[Row]:
    while True:
        yield {"tokens": random.choices(range(30_000), k=128), "label": [1]}


def _images() -> Iterator[Row]:
    while True:
        yield {"image": [random.randbytes(20_000)], "label": [1]}


# The rows, how many are in a file, and the compression.
DATA: dict[str, tuple[Callable[[], Iterator[Row]], int, str]] = {
    "taxi, gzip": (_taxi_trips, 15_000, "GZIP"),
    "taxi, plain": (_taxi_trips, 15_000, ""),
    "vectors, gzip": (_vectors, 15_000, "GZIP"),
    "tokens, gzip": (_tokens, 10_000, "GZIP"),
    "images, plain": (_images, 500, ""),
}


def measure(rounds: int = 3, files: int = 20) -> dict[str, Any]:
    """For each kind of data, rows a second and the median ratio to tf.data; and peak memory in MiB."""
    with tempfile.TemporaryDirectory() as folder:
        speed = _in_new_process(_speeds, Path(folder), rounds, files)
        taxi = Path(folder, "taxi, plain")
        small, large = (_in_new_process(_peak_memory, _linked(taxi, count)) for count in (files, 10 * files))
    return {"speed": speed, "memory": {"mib": small, "mib_at_ten_times": large}}


def _in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _speeds(folder: Path, rounds: int, files: int) -> dict[str, dict[str, float]]:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    random.seed(0)
    figures = {}
    for name, (make_rows, count, compression) in DATA.items():
        row_bytes = _write(folder / name, itertools.islice(make_rows(), count), compression) // count
        paths = _linked(folder / name, files)
        ours = functools.partial(_batches, paths)
        theirs = functools.partial(_tf_data, paths, compression, (SHUFFLE_MB << 20) // row_bytes, next(ours()))
        pairs = [(_rows_a_second(ours), _rows_a_second(theirs)) for _ in range(rounds)]
        figures[name] = {
            "rows_a_second": statistics.median(pair[0] for pair in pairs),
            "tf_data_rows_a_second": statistics.median(pair[1] for pair in pairs),
            "ratio": statistics.median(pair[0] / pair[1] for pair in pairs),
        }
    return figures


def _write(path: Path, rows: Iterable[Row], compression: str) -> int:
    """Returns the bytes of the records."""
    import tensorflow as tf

    lists = {bytes: "bytes_list", float: "float_list", int: "int64_list"}
    size = 0
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for row in rows:
            example = tf.train.Example()
            for name, values in row.items():
                feature = example.features.feature[name]
                if values:
                    getattr(feature, lists[type(values[0])]).value.extend(values)
            writer.write(record := example.SerializeToString())
            size += len(record)
    return size


def _linked(file: Path, count: int) -> list[str]:
    """The file under several names: more data without more writing."""
    links = [f"{file} {number} of {count}" for number in range(count)]
    for link in links:
        if not os.path.exists(link):
            os.link(file, link)
    return links


def _batches(files: list[str]) -> Iterator[dict[str, Any]]:
    return worker.batches(files, BATCH_SIZE, shuffle=True, shuffle_buffer_mb=SHUFFLE_MB)


def _tf_data(files: list[str], compression: str, shuffle_rows: int, like: dict[str, Any]) -> Iterable[dict[str, Any]]:
    """tf.data's quick way: batch first, then parse to dense tensors."""
    import tensorflow as tf

    features = {}
    for name, array in like.items():
        dtype = tf.string if array.dtype == object else tf.as_dtype(array.dtype)
        features[name] = tf.io.FixedLenFeature(array.shape[1:], dtype, tf.zeros(array.shape[1:], dtype))
    records = tf.data.TFRecordDataset(files, compression).shuffle(shuffle_rows).batch(BATCH_SIZE, drop_remainder=True)
    return records.map(lambda batch: tf.io.parse_example(batch, features)).prefetch(2)


def _rows_a_second(make_batches: Callable[[], Iterable[dict[str, Any]]]) -> float:
    """By processor time of all threads, so that other programs on the machine do not count."""
    start = time.process_time()
    rows = BATCH_SIZE * sum(1 for _ in make_batches())
    return rows / (time.process_time() - start)


def _peak_memory(files: list[str]) -> float:
    import psutil

    process = psutil.Process()
    return float(max(process.memory_info().rss for _ in _batches(files))) / 2**20
