"""Bad arguments, damaged files and incomplete images."""

import contextlib
import gzip
import re
import struct
import sys

import pytest

from tests.support import records
from tests.support.records import FORMATS, as_rank, ids, write, write_numbered
from tfx_k8s_trainer import worker
from tfx_k8s_trainer.worker._data import layout


@pytest.fixture
def files(tmp_path):
    return write_numbered(tmp_path, [3, 2], fare=[1.0])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"batch_size": 6}, ValueError, "5 rows in .*fewer than one batch of 6. Lower batch_size"),
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ({"batch_size": 2.5}, TypeError, "batch_size must be a whole number"),
        ({"start_step": -1}, ValueError, "start_step must be at least 0"),
        ({"seed": None}, TypeError, "seed must be a whole number"),
        ({"cache": "/tmp"}, TypeError, "cache must be True, False or None.*TFX_K8S_TRAINER_CACHE"),
        ({"features": {"id": (2, 2)}}, ValueError, "gives 'id' 2 widths, and it takes 1"),
        ({"files": []}, ValueError, "given no files"),
        ({"files": None}, ValueError, "given no files"),
        ({"features": []}, ValueError, "features is empty"),
        ({"features": {"id": 0}}, ValueError, "width of 'id' in features must be at least 1"),
        ({"features": ["fares"]}, ValueError, r"Did you mean 'fare'\?"),
        ({"features": ["zzz"]}, ValueError, "The data has fare, id"),
    ],
)
def test_bad_arguments_fail_at_the_call(files, arguments, error, message):
    with pytest.raises(error, match=message):
        worker.batches(**{"files": files, "batch_size": 2, **arguments})


@pytest.mark.parametrize("batch_size", ["4", 4.0])
def test_numbers_as_they_come_from_a_config(files, batch_size):
    assert ids(worker.batches(files, batch_size)) == [[0, 1, 2, 3]]


def test_a_batch_that_the_ranks_cannot_divide(files):
    with as_rank(0, 3), pytest.raises(ValueError, match=r"4 rows do not divide among 3 ranks. Use 3 or 6"):
        worker.batches(files, 4)


def test_each_pattern_must_match(files, tmp_path):
    with pytest.raises(FileNotFoundError, match=re.escape(f"No file matches {tmp_path}/eval/*")):
        worker.batches([files, f"{tmp_path}/eval/*"], 1)


@pytest.mark.parametrize("file_format", FORMATS)
def test_no_rows(tmp_path, file_format):
    with pytest.raises(ValueError, match="There are no rows in"):
        worker.batches(write(tmp_path / "data", [], file_format), 1, drop_remainder=False)


def test_mixed_formats(files, tmp_path):
    parquet = write(tmp_path / "more", [{"id": [1]}], "parquet")
    with pytest.raises(ValueError, match=f"{parquet} is Parquet and {tmp_path}/part-000 is not"):
        worker.batches([files, parquet], 1)


@pytest.mark.parametrize(("name", "option"), [("_mask", {"drop_remainder": False}), ("id/length", {"lengths": True})])
def test_a_feature_is_never_overwritten(tmp_path, name, option):
    with pytest.raises(ValueError, match=f"has a feature '{name}' already"):
        worker.batches(write(tmp_path / "data", [{"id": [1], name: [1]}]), 1, **option)


@pytest.mark.parametrize("file_format", FORMATS)
def test_truncation_anywhere_names_the_file(tmp_path, file_format):
    path = tmp_path / "data"
    write(path, [{"id": [1]}, {"id": [2]}], file_format)
    whole = path.read_bytes()
    between_records = len(whole) // 2 if file_format == "plain" else None  # that is a valid, shorter file
    for size in set(range(1, len(whole), 1 + len(whole) // 100)) - {between_records}:
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=f"{path} is truncated or corrupt"):
            list(worker.batches(path, 1))


@pytest.mark.parametrize("file_format", ["plain", "gzip"])
def test_no_damaged_byte_changes_the_rows(tmp_path, file_format):
    path = tmp_path / "data"
    write(path, [{"id": [1]}, {"id": [2]}], file_format)
    whole = path.read_bytes()
    unused_gzip_header = range(3, 10) if file_format == "gzip" else ()
    for place in set(range(len(whole))) - set(unused_gzip_header):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0xFF]) + whole[place + 1 :])
        with pytest.raises(ValueError, match=f"{path} is truncated or corrupt"):
            list(worker.batches(path, 1))


def test_a_damaged_parquet_page(tmp_path):
    path = tmp_path / "data"
    write(path, [{"text": [b"precious"]}], "parquet")
    path.write_bytes(path.read_bytes().replace(b"precious", b"spurious", 1))
    with pytest.raises(ValueError, match=f"{path} is truncated or corrupt.*CRC"):
        worker.batches(path, 1)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.gz", b"", "it has no bytes"),
        ("b", b"fare,tips\r\n1.0,2.0\r\n", "is text, such as CSV"),
        ("b", b'{"rows": 5}\n', "is JSON.*a pattern that leaves it out"),
        ("b", gzip.compress(b'{"rows": 5}\n', mtime=0), "is compressed, and inside it is JSON"),
        ("b", b"Obj\x01\x04\x14avro.codec", "is Avro"),
        ("b", bytes(range(64)), "neither TFRecords, gzip nor Parquet"),
        ("b", records.checked(struct.pack("<Q", 1 << 50)), "record 1 claims .* bytes"),
        ("b", records.checked(struct.pack("<Q", (1 << 31) - 1)), "ends inside record 1"),
        ("b", records.framed([b"some text"]), "not a tf.Example"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
@pytest.mark.parametrize("sample_bytes", [1, 1 << 20])
def test_other_content_names_the_file_however_late(files, tmp_path, monkeypatch, name, content, message, sample_bytes):
    monkeypatch.setattr(layout, "SAMPLE_BYTES", sample_bytes)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{tmp_path / name}.*{message}"):
        list(worker.batches([files, tmp_path / name], 1, shuffle=True))


@contextlib.contextmanager
def without(*modules):
    with pytest.MonkeyPatch.context() as patch:
        for module in modules:
            patch.setitem(sys.modules, module, None)
        yield


@pytest.mark.parametrize(
    ("file_format", "modules", "packages"),
    [
        ("gzip", ["numpy"], "numpy"),
        ("gzip", ["google.protobuf.message_factory", "google_crc32c"], "protobuf google-crc32c"),
        ("parquet", ["pyarrow.parquet"], "pyarrow"),
    ],
)
def test_what_the_image_lacks_is_named_at_the_call(tmp_path, file_format, modules, packages):
    files = write_numbered(tmp_path, [1], file_format)
    with without(*modules), pytest.raises(ImportError, match=f"pip install {packages}$"):
        worker.batches(files, 1)


def test_without_pyarrow_gzip_is_read_uncached_unless_the_cache_was_asked_for(tmp_path):
    files = write_numbered(tmp_path, [2], "gzip")
    with without("pyarrow"):
        with pytest.warns(UserWarning, match="pip install pyarrow.*more slowly"):
            assert ids(worker.batches(files, 2)) == [[0, 1]]
        with pytest.raises(ImportError, match="pip install pyarrow"):
            worker.batches(files, 2, cache=True)


def test_a_pyarrow_that_is_too_old_is_named(tmp_path, monkeypatch):
    files = write_numbered(tmp_path, [1], "parquet")
    monkeypatch.setattr("pyarrow.__version__", "14.0.2")
    with pytest.raises(ImportError, match=r"the image's 14\.0\.2.*pyarrow>=15"):
        worker.batches(files, 1)
