"""Finds the input files, and tells their format from their first bytes."""

from __future__ import annotations

import enum
from collections.abc import Iterable

from tfx_k8s_trainer import _storage


class Format(enum.Enum):
    EMPTY = "empty"
    PARQUET = "Parquet"
    TFRECORD = "TFRecord"


def find(patterns: Iterable[str]) -> list[str]:
    """Each file once, in the same order on every rank."""
    paths = []
    for pattern in patterns:
        found = _storage.glob(pattern)
        if not found:
            raise FileNotFoundError(
                f"No file matches {pattern}. Give a file, or a pattern such as folder/*, that this worker can see."
            )
        paths += found
    return list(dict.fromkeys(paths))


def format_of(path: str) -> Format:
    with _storage.open_file(path) as file:
        start = file.read(4)
    if start:
        return Format.PARQUET if start == b"PAR1" else Format.TFRECORD
    if path.lower().endswith((".gz", ".parquet")):  # these formats have a header even with no rows
        raise damaged(path, "it has no bytes")
    return Format.EMPTY


def damaged(path: str, detail: str) -> ValueError:
    return ValueError(f"{path} is truncated or corrupt: {detail}. Write it again, or leave it out.")
