"""Real ranks that read with the same arguments, or with different ones."""

import multiprocessing
import shutil
import tempfile
import time

import pytest

from tests.support.functions import run
from tests.support.records import write_numbered
from tfx_k8s_trainer import TrainingError, worker

TWO_RANKS = {"framework": "jax", "num_workers": 2}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "rows").mkdir()
    write_numbered(tmp_path / "rows", [20, 20])
    return str(tmp_path / "rows")


def test_a_seed_for_each_rank_ends_training_early(tmp_path, folder):
    def train(files):
        for step, _ in enumerate(worker.batches(files, 4, shuffle=True, seed=worker.context().rank, epochs=None)):
            worker.report(step)
            time.sleep(0.05)

    with pytest.raises(TrainingError, match="reads its data with seed=0, and rank 1 with seed=1"):
        run(tmp_path / "root", train, folder, timeout="2m", **TWO_RANKS)


def test_files_that_are_divided_by_hand_are_refused_even_in_a_loaders_process(tmp_path, folder):
    def train(files):
        own = f"{files}/part-00{worker.context().rank}"
        loader = multiprocessing.get_context("fork").Process(target=lambda: list(worker.batches(own, 4)))
        loader.start()
        loader.join()

    with pytest.raises(TrainingError, match=r"reads its data with files=<1 of .*, and rank 1 with files=<1 of "):
        run(tmp_path / "root", train, folder, **TWO_RANKS)


def test_a_chief_may_look_at_a_batch_and_each_rank_may_have_its_own_copy(tmp_path, folder):
    def train(files):
        me = worker.context()
        if me.is_chief:
            next(worker.batches(files, 2))
        with tempfile.TemporaryDirectory() as own:
            shutil.copytree(files, own, dirs_exist_ok=True)
            return [len(list(worker.batches(own, 4, shuffle=True, seed=n, prefetch=me.is_chief))) for n in range(3)]

    assert run(tmp_path / "root", train, folder, **TWO_RANKS).value == [10, 10, 10]


def test_a_chief_that_evaluates_alone_would_miss_rows_and_is_refused(tmp_path, folder):
    def train(files):
        held_out = worker.batches(files, 4)
        return len(list(held_out)) if worker.context().is_chief else None

    with pytest.raises(TrainingError, match=r"read its share of <2 of .* to the end, and rank 1 read none"):
        run(tmp_path / "root", train, folder, **TWO_RANKS)


def test_independent_ranks_read_as_they_like(tmp_path, folder):
    def train(files):
        return len(list(worker.batches(files, 4, shuffle=True, seed=worker.context().rank)))

    assert run(tmp_path / "root", train, folder, independent_ranks=True, **TWO_RANKS).value == 10
