"""Of several who create one file, one wins, also through TensorFlow, which has no conditional write."""

import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorflow as tf

from tfx_k8s_trainer import _storage
from tfx_k8s_trainer._driver import ownership
from tfx_k8s_trainer._protocol import folder
from tfx_k8s_trainer._storage import gfile_store


@pytest.fixture
def through_tensorflow(tmp_path, monkeypatch):
    """Opening a file takes a while, as on an object store, so that racers overlap."""
    open_file = tf.io.gfile.GFile

    def open_slowly(*arguments):
        time.sleep(random.uniform(0, 0.02))
        return open_file(*arguments)

    _storage.reconnect()
    monkeypatch.setitem(sys.modules, "fsspec", None)
    monkeypatch.setattr(tf.io.gfile, "GFile", open_slowly)
    yield f"file://{tmp_path}"
    _storage.reconnect()


def test_one_of_several_racers_wins(through_tensorflow):
    names = [f"racer {number}".encode() for number in range(4)]
    together = threading.Barrier(len(names))

    def race(path, name):
        together.wait()
        return _storage.create(path, name)

    with ThreadPoolExecutor(len(names)) as threads:
        for claim in range(5):
            path = f"{through_tensorflow}/{claim}"
            won = threads.map(race, [path] * len(names), names)
            winners = [name for name, has_won in zip(names, won, strict=True) if has_won]
            assert winners == [_storage.read(path)]
    assert _storage.names(through_tensorflow) == _storage.list_files(through_tensorflow) == list("01234")


def test_a_racer_that_was_killed_delays_the_others_but_does_not_stop_them(through_tensorflow, monkeypatch):
    monkeypatch.setattr(gfile_store, "_DEAD_BID_SECONDS", 0.5)
    _storage.write(f"{through_tensorflow}/.bids/claim~0", b"")
    started = time.monotonic()
    assert _storage.create(f"{through_tensorflow}/claim", b"mine")
    assert time.monotonic() - started > 0.5


def test_an_owner_whose_file_a_rival_has_replaced_gives_way(tmp_path):
    run = folder.RunFolder(str(tmp_path))
    first = ownership.Ownership(run, 1, "first")
    assert first.acquire()
    assert first.holds()
    rival = ownership.find(run)[1]._replace(token="rival")
    folder.write(f"{run.owners}/1", rival)
    assert not first.holds()
    first.release()
    assert ownership.find(run) == (1, rival)
