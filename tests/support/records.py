"""Writes small data files without TensorFlow, and reads them as a given rank.

A row maps names to lists of ints, floats or bytes.
"""

import gzip
import json
import os
import struct
from unittest import mock

import google_crc32c
import numpy as np

from tfx_k8s_trainer import worker
from tfx_k8s_trainer.worker._context import CONTEXT_VARIABLE

FORMATS = ["plain", "gzip", "parquet"]


def varint(number):
    number %= 1 << 64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def cell(values):
    if not values:
        return b""
    if isinstance(values[0], bytes):
        return field(1, b"".join(field(1, value) for value in values))
    if isinstance(values[0], float):
        return field(2, field(1, struct.pack(f"<{len(values)}f", *values)))
    return field(3, field(1, b"".join(map(varint, values))))


def example_of_cells(cells):
    return field(1, b"".join(field(1, field(1, name.encode()) + field(2, value)) for name, value in cells.items()))


def example(row):
    return example_of_cells({name: cell(values) for name, values in row.items()})


def framed(records):
    def checked(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % (1 << 32))

    return b"".join(checked(struct.pack("<Q", len(record))) + checked(record) for record in records)


def write(path, rows, file_format="plain"):
    if file_format == "parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        names = dict.fromkeys(name for row in rows for name in row)
        table = pa.table({name: [row.get(name) for row in rows] for name in names})
        pq.write_table(table, path, row_group_size=max(7, len(rows) // 3), write_page_checksum=True)
    else:
        content = framed(map(example, rows))
        path.write_bytes(gzip.compress(content, 1) if file_format == "gzip" else content)
    return str(path)


def write_numbered(folder, sizes, file_format="plain", **more):
    """Files of these many rows, whose feature "id" counts from 0 across them. Returns their pattern."""
    start = 0
    for number, size in enumerate(sizes):
        rows = [{"id": [index], **more} for index in range(start, start + size)]
        write(folder / f"part-{number:03}", rows, file_format)
        start += size
    return f"{folder}/part-*"


def as_rank(rank, world_size):
    context = {"rank": rank, "world_size": world_size, "local_rank": 0, "attempt": 1, "checkpoint_dir": ""}
    return mock.patch.dict(os.environ, {CONTEXT_VARIABLE: json.dumps(context)})


def global_batches(world_size, *arguments, **options):
    """Every rank's shares, joined step by step. Ranks must agree on steps, keys, types and shapes."""
    ranks = []
    for rank in range(world_size):
        with as_rank(rank, world_size):
            ranks.append(list(worker.batches(*arguments, **options)))
    forms = {tuple((key, array.dtype, array.shape) for key, array in share.items()) for own in ranks for share in own}
    assert len(forms) <= 1
    steps = zip(*ranks, strict=True)
    return [{key: np.concatenate([share[key] for share in step]) for key in step[0]} for step in steps]


def ids(batches):
    return [batch["id"].tolist() for batch in batches]
