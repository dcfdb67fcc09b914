"""Gives each test of `worker.batches` a cache of its own."""

import pytest

from tfx_k8s_trainer.worker._data.options import CACHE_VARIABLE


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """The cache's folder: each test's own, and apart from its data."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv(CACHE_VARIABLE, str(folder))
    return folder
