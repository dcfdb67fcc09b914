"""Which rows each rank gets, and in what order."""

import contextlib
import itertools
import tempfile
import threading
import tracemalloc
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.support.records import FORMATS, global_batches, ids, write_numbered
from tests.support.waiting import wait_for
from tfx_k8s_trainer import worker
from tfx_k8s_trainer.worker import _session
from tfx_k8s_trainer.worker._input import api, example_source, order, tfrecord

file_sizes = st.lists(st.integers(0, 40), min_size=1, max_size=5)
formats = st.sampled_from(FORMATS)
world_sizes = st.integers(1, 5)
shares = st.integers(1, 6)
quick = settings(max_examples=40)


@contextlib.contextmanager
def numbered_files(sizes, file_format):
    """With buffers so small that a few rows cross all of their limits."""
    checked = api.checked
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(tfrecord, "_CHUNK_BYTES", 150),
        mock.patch.object(order, "_BLOCK_ROWS", 8),
        mock.patch.object(example_source, "_PIECE_BYTES", 400),
        mock.patch.object(api, "checked", lambda *args, **more: checked(*args, **more)._replace(shuffle_bytes=200)),
    ):
        yield write_numbered(Path(folder), sizes, file_format)


def flat(steps):
    return list(itertools.chain.from_iterable(steps))


@quick
@given(file_sizes, formats, world_sizes, shares, st.booleans())
def test_ranks_take_equal_steps_and_miss_only_the_remainder(sizes, file_format, world_size, share, shuffle):
    rows, batch_size = sum(sizes), world_size * share
    assume(rows >= batch_size)
    with numbered_files(sizes, file_format) as files:
        steps = ids(global_batches(world_size, files, batch_size, shuffle=shuffle))
    assert [len(step) for step in steps] == [batch_size] * (rows // batch_size)
    assert len(set(flat(steps)) & set(range(rows))) == rows - rows % batch_size


@quick
@given(file_sizes, formats, world_sizes, shares, st.booleans())
def test_evaluation_covers_every_row_once(sizes, file_format, world_size, share, shuffle):
    assume(sum(sizes))
    with numbered_files(sizes, file_format) as files:
        steps = global_batches(world_size, files, world_size * share, shuffle=shuffle, drop_remainder=False)
    assert sorted(flat(step["id"][step["_mask"]] for step in steps)) == list(range(sum(sizes)))
    assert all(step["_mask"].all() for step in steps[:-1])
    assert steps[-1]["_mask"].any()


@quick
@given(file_sizes, formats, world_sizes, shares, st.booleans(), st.integers(0, 9))
def test_global_batches_do_not_depend_on_the_world_size(sizes, file_format, world_size, share, drop_remainder, seed):
    assume(sum(sizes) >= world_size * share)
    options = {"shuffle": True, "seed": seed, "epochs": 2, "drop_remainder": drop_remainder}
    with numbered_files(sizes, file_format) as files:
        alone = worker.batches(files, world_size * share, prefetch=False, **options)
        assert ids(global_batches(world_size, files, world_size * share, **options)) == ids(alone)


@quick
@given(file_sizes, formats, st.integers(1, 9), st.booleans(), st.integers(0, 60))
def test_resuming_gives_the_rest_of_the_same_sequence(sizes, file_format, share, drop_remainder, start):
    assume(sum(sizes) >= 2 * share)
    options = {"shuffle": True, "epochs": 4, "drop_remainder": drop_remainder}
    with numbered_files(sizes, file_format) as files:
        whole = ids(worker.batches(files, 2 * share, **options))
        assert ids(global_batches(2, files, 2 * share, start_step=start, **options)) == whole[start:]


def test_resuming_after_a_million_epochs_does_not_read_them(tmp_path):
    batches = worker.batches(write_numbered(tmp_path, [7]), 2, epochs=None, start_step=3_000_002)
    assert ids(itertools.islice(batches, 2)) == [[4, 5], [0, 1]]


def test_shuffling_mixes_files_and_differs_by_seed_and_epoch(tmp_path):
    files = write_numbered(tmp_path, [50, 50])
    first, second = ids(worker.batches(files, 100, shuffle=True, epochs=2))
    [other_seed] = ids(worker.batches(files, 100, shuffle=True, seed=1))
    assert len({tuple(rows) for rows in (first, second, other_seed, range(100))}) == 4
    assert 15 < sum(row < 50 for row in first[:50]) < 35


def test_a_file_that_two_patterns_match_is_read_once(tmp_path):
    files = write_numbered(tmp_path, [2, 2])
    assert ids(worker.batches([tmp_path / "part-001", files], 2)) == [[2, 3], [0, 1]]


@pytest.mark.parametrize("file_format", ["plain", "parquet"])
def test_memory_does_not_grow_with_the_data(tmp_path, file_format):
    write_numbered(tmp_path, [100], file_format, blob=[bytes(10_000)])

    def peak(megabytes):
        for number in range(megabytes):
            (tmp_path / f"{megabytes}-{number}").hardlink_to(tmp_path / "part-000")
        batches = worker.batches(f"{tmp_path}/{megabytes}-*", 10, shuffle=True, shuffle_buffer_mb=2)
        tracemalloc.start()
        try:
            assert sum(1 for _ in batches) == 10 * megabytes
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(100) < 2 * peak(10)


def test_each_batch_counts_as_progress(tmp_path, monkeypatch):
    session = _session.Session()
    monkeypatch.setattr(_session, "_active", session)
    batches = worker.batches(write_numbered(tmp_path, [3]), 1)
    for _ in range(3):
        session.take_progress()
        next(batches)
        assert session.take_progress()


def test_an_abandoned_reader_leaves_no_thread(tmp_path):
    before = set(threading.enumerate())
    batches = worker.batches(write_numbered(tmp_path, [3]), 1, epochs=None)
    next(batches)
    [reading] = set(threading.enumerate()) - before
    del batches
    assert wait_for(lambda: not reading.is_alive(), "the reading thread to end")
