"""Drawn files of every type through `worker.batches`. `python -m benchmarks.reading_values` runs many more seeds."""

from unittest import mock

import pytest

from tests.support import drawn_data, records
from tests.support.records import every_row
from tfx_k8s_trainer.worker._data import layout

WAYS = [{}, {"fill": 1}, {"lengths": True}]


def read_in_every_way(seed, folder):
    """Returns how many features were read, and how many were tried."""
    drawn = drawn_data.draw(seed, folder)
    counts = []
    for options in WAYS:
        plain = drawn_data.compare(drawn, every_row, batch_size=5, cache=False, **options)
        with records.tiny_blocks():
            cached = drawn_data.compare(drawn, every_row, batch_size=5, cache=True, shuffle=True, **options)
        assert cached.keys() == plain.keys(), [(plain | cached)[name] for name in cached.keys() ^ plain.keys()]
        counts.append(len(drawn.stored) - len(plain))
    drawn.tame.clear()  # with so small a sample, a later list may be too long
    with mock.patch.object(layout, "SAMPLE_BYTES", 1), records.tiny_blocks():
        drawn_data.compare(drawn, every_row, batch_size=5, cache=seed % 2 == 0, **WAYS[seed // 6 % len(WAYS)])
    return sum(counts), len(WAYS) * len(drawn.stored)


@pytest.mark.parametrize("first_seed", [0, 6, 12, 18])
def test_every_value_is_the_stored_one_or_is_refused_by_name(tmp_path, first_seed):
    counts = [read_in_every_way(seed, tmp_path / str(seed)) for seed in range(first_seed, first_seed + 6)]
    read, tried = map(sum, zip(*counts, strict=True))
    assert tried / 2 < read < tried
