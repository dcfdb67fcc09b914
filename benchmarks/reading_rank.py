"""One rank that reads, on one core, and prints what that cost."""

import itertools
import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np  # noqa: F401 - imports are not what is measured
import psutil
import pyarrow as pa
import pyarrow.compute
import pyarrow.parquet

from tfx_k8s_trainer import worker

SHUFFLE_BYTES = 32 << 20


def cost(read: Callable[[], Iterable[Any]]) -> dict[str, float]:
    """Processor time is that of all threads, so other programs on the machine hardly count."""
    process = psutil.Process()
    start, bytes_before = time.process_time(), process.io_counters().read_chars
    steps = sum(1 for _ in read())
    # getrusage's peak would include that of the parent.
    peak_kib = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return {
        "steps": steps,
        "seconds": time.process_time() - start,
        "bytes": process.io_counters().read_chars - bytes_before,
        "mib": peak_kib / 1024,
    }


def whole_call(files: str, batch_size: int, steps: int | None = None, **options: Any) -> dict[str, float]:
    return cost(lambda: itertools.islice(worker.batches(files, batch_size, shuffle=True, **options), steps))


def later_epoch(files: str, batch_size: int, **options: Any) -> dict[str, float]:
    from tfx_k8s_trainer.worker._data.options import checked
    from tfx_k8s_trainer.worker._data.reader import Reader

    reader = Reader(checked(files, batch_size, **{**worker.batches.__kwdefaults__, "shuffle": True, **options}))
    place = worker.context()
    second_epoch = range(reader.steps_per_epoch, 2 * reader.steps_per_epoch)
    return cost(lambda: reader.share(place.rank, place.world_size, second_epoch))


def tf_data(files: str, batch_size: int, fill: int) -> dict[str, float]:
    """Its quick way to the same dense arrays: batch first, then parse. It shuffles as much data at a time."""
    import tensorflow as tf

    paths = sorted(tf.io.gfile.glob(files))
    records = tf.data.TFRecordDataset(paths, "GZIP" if paths[0].endswith(".gz") else "")
    first = [tf.train.Example.FromString(record) for record in records.take(1000).as_numpy_iterator()]
    dtypes, features = {"bytes_list": tf.string, "float_list": tf.float32, "int64_list": tf.int64}, {}
    for name, feature in itertools.chain.from_iterable(example.features.feature.items() for example in first):
        if kind := feature.WhichOneof("kind"):
            shape = [width] if (width := len(getattr(feature, kind).value)) > 1 else []
            default = tf.constant(b"" if kind == "bytes_list" else fill, dtypes[kind], shape)
            features[name] = tf.io.FixedLenFeature(shape, dtypes[kind], default)
    row_bytes = sum(example.ByteSize() for example in first) // len(first)
    batches = records.shuffle(SHUFFLE_BYTES // row_bytes).batch(batch_size, drop_remainder=True)
    return cost(lambda: batches.map(lambda batch: tf.io.parse_example(batch, features)).prefetch(2))


if __name__ == "__main__":
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    pa.scalar(0)  # the first one imports pandas
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
