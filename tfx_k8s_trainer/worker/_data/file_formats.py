"""Tells a file's format from its first bytes, for `files`. It names a format that cannot be read in its error."""

from __future__ import annotations

import enum
import re
import zlib

from tfx_k8s_trainer._debug import swallowed
from tfx_k8s_trainer.worker._data.options import require

ANY_HEADER = 32 + zlib.MAX_WBITS  # has zlib accept gzip's header as well as its own
_FOREIGN = {
    rb"\s*[{[][\t\n\r -\xff]+\Z": "JSON",
    rb"Obj\x01": "Avro",
    rb"ORC[^ -~]": "ORC",
    rb"ARROW1": "Arrow IPC",
    rb"PARE": "encrypted Parquet",
    rb"\x93NUMPY": "a NumPy array",
    rb"PK\x03\x04": "a zip archive",
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    rb"BZh\d": "compressed with bzip2",
    rb"\xfd7zXZ": "compressed with xz",
    rb"\x89PNG|\xff\xd8\xff": "an image",
    rb"[\t\n\r -\xff]{8,}\Z": "text, such as CSV",
}


class FileFormat(enum.Enum):
    EMPTY = enum.auto()
    PARQUET = enum.auto()
    TFRECORD = enum.auto()
    COMPRESSED_TFRECORD = enum.auto()


def of(path: str, start: bytes) -> FileFormat:
    if not start:
        if path.lower().endswith((".gz", ".parquet")):  # these formats have a header even with no rows
            raise damaged(path, "it has no bytes")
        return FileFormat.EMPTY
    if start.startswith(b"PAR1"):
        return FileFormat.PARQUET
    require("Reading TFRecords", {"google.protobuf.message_factory": "protobuf", "google_crc32c": "google-crc32c"})
    from tfx_k8s_trainer.worker._data.tfrecord_header import is_header

    if is_header(start):  # first, since a record's length can begin like anything
        return FileFormat.TFRECORD
    _refuse_foreign(path, start, "")
    with swallowed(zlib.error):
        _refuse_foreign(path, zlib.decompressobj(ANY_HEADER).decompress(start, 256), "compressed, and inside it is ")
        return FileFormat.COMPRESSED_TFRECORD
    if start.startswith(b"\x1f\x8b"):
        return FileFormat.COMPRESSED_TFRECORD  # reading it will say what is wrong
    raise damaged(path, "it starts like neither TFRecords, gzip nor Parquet")


def damaged(path: str, detail: str) -> ValueError:
    return ValueError(f"{path} is truncated or corrupt: {detail}. Write it again, or leave it out.")


def _refuse_foreign(path: str, start: bytes, wrapping: str) -> None:
    from tfx_k8s_trainer.worker._data.tfrecord_header import is_header

    for signature, kind in _FOREIGN.items():
        if re.match(signature, start) and not is_header(start):
            raise ValueError(
                f"{path} is {wrapping}{kind}, and worker.batches reads TFRecords and Parquet. "
                "Convert it, or give a pattern that leaves it out."
            )
