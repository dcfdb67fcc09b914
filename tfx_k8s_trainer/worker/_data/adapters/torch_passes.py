"""Decides which steps each pass over `worker.torch_dataset` reads: the next epoch, unless the last was only a look.

A loader's workers get a new copy of the dataset for each pass, so all of this is in shared memory. Each worker decides
alone, from facts of the last pass that no longer change, and so all agree without waiting for each other.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from tfx_k8s_trainer.worker._data import consumers, positions
from tfx_k8s_trainer.worker._data.layout import Arrays

_MOST_LOADER_WORKERS = 1024
_REMEMBERED_PASSES = 8
_NONE = -1


def _numbers(*names: str) -> list[tuple[str, Any]]:
    return [(name, np.int64) for name in names]


# Of each loader worker: how many passes it has begun, the epoch of its last, and the one that `set_epoch` chose.
_WORKER = np.dtype(_numbers("passes", "epoch", "chosen"))
# Of each pass. `stepped_in` holds the pass's number if training took a step in it. The first worker writes the rest.
_PASS = np.dtype(_numbers("stepped_in", "batches", "is_whole", "is_read", "is_exhausted", "loaders"))
# `is_adrift`: the epoch no longer follows from the step.
_COMMON = np.dtype(_numbers("pinned_epoch", "pinned_batches", "is_adrift"))
_LAYOUT = np.dtype(
    [("workers", _WORKER, _MOST_LOADER_WORKERS), ("passes", _PASS, _REMEMBERED_PASSES), ("common", _COMMON)]
)


class Passes:
    def __init__(self, start_step: int, steps_per_epoch: int) -> None:
        self._start_step = start_step
        self._length = steps_per_epoch
        self._memory = torch.zeros(_LAYOUT.itemsize, dtype=torch.uint8).share_memory_()
        self._workers["chosen"] = _NONE
        self._common["pinned_epoch"] = _NONE
        self._has_chosen = False
        self._first_step = 0  # of this attempt, before which a batch had been read
        self._at_last_step = (0, 0)  # the pass, and its batches

    def choose(self, epoch: int) -> None:
        self._workers["chosen"] = epoch
        self._common["is_adrift"] = False
        self._has_chosen = True

    def pin(self, epoch: int, batches_done: int) -> None:
        """For a callback that resumes: passes begin there until `unpin`."""
        self._common["pinned_epoch"] = epoch
        self._common["pinned_batches"] = batches_done

    def unpin(self) -> None:
        """The pass that has begun counts, however little of it is left."""
        self._common["pinned_epoch"] = _NONE
        number = int(self._workers["passes"].max())
        self._facts(number)["stepped_in"] = number

    def epoch(self, *, is_begun: bool) -> int:
        """Of the next pass, or of one that a loader has begun, though its workers may not have yet."""
        worker = self._workers[0].copy()
        if is_begun and worker["passes"]:
            return int(worker["epoch"])
        return self._epoch_of(int(worker["passes"]) + 1, worker, self._start())

    def begin(self) -> tuple[int, range]:
        """The number of a new pass, from 1, and its steps. Every worker of the loader calls it."""
        loader, loaders = consumers.loader_worker()
        number = int(self._workers[loader]["passes"]) + 1
        start = self._start()
        epoch = self._epoch_of(number, self._workers[loader], start)
        if self._common["pinned_epoch"] != _NONE:
            epoch = int(self._common["pinned_epoch"])
            start = epoch * self._length + int(self._common["pinned_batches"])
        steps = range(max(start, epoch * self._length), (epoch + 1) * self._length)
        if loader == 0:
            facts = self._facts(number)
            facts["batches"] = facts["is_read"] = facts["is_exhausted"] = 0
            facts["is_whole"] = len(steps) == self._length
            facts["loaders"] = loaders if torch.utils.data.get_worker_info() else 0
        self._workers[loader::loaders] = (number, epoch, _NONE)  # also for a later loader with more workers
        return number, steps

    def counted(self, number: int, steps: range, batches: Iterator[Arrays]) -> Iterator[Arrays]:
        loader, loaders = consumers.loader_worker()
        if loader:
            yield from batches
            return
        facts = self._facts(number)
        for count, batch in enumerate(batches, 1):
            facts["batches"] = count
            facts["is_read"] = count >= len(steps[::loaders])
            yield batch
        facts["is_read"] = facts["is_exhausted"] = True

    def note_step(self) -> None:
        number = int(self._workers["passes"].max())
        facts = self._facts(number)
        facts["stepped_in"] = number
        batches = int(facts["batches"])
        last_number, last_batches = self._at_last_step
        self._at_last_step = (number, batches)
        if batches and not self._first_step:
            self._first_step = positions.training.steps_taken
        feeds_training = number == last_number and 0 < last_batches < batches
        if not feeds_training:
            return
        if self._common["is_adrift"]:
            raise ValueError(
                "An earlier pass over this worker.torch_dataset was left unfinished or was not trained on, so a "
                "resumed run would read other batches. Train on whole passes, and make a second dataset for other "
                "uses; or call set_epoch before each pass."
            )
        if not self._has_chosen:
            position = int(self._workers[0]["epoch"]) * self._length + batches * max(1, int(facts["loaders"]))
            positions.check_resumed(self._first_step, position)

    def _start(self) -> int:
        return 0 if positions.training.ignores_start_step else self._start_step

    def _epoch_of(self, number: int, worker: Any, start: int) -> int:
        if worker["chosen"] != _NONE:
            return int(worker["chosen"])
        if number == 1:
            return start // self._length
        last = self._facts(number - 1)
        is_trained_on = last["stepped_in"] == number - 1
        if not is_trained_on and self._is_look(last):
            return int(worker["epoch"])
        reads_its_way = bool(positions.training.restored_step) and not start  # to where it resumes
        if (not last["is_read"]) if is_trained_on else (last["is_whole"] and not reads_its_way):
            self._common["is_adrift"] = True
        return int(worker["epoch"]) + 1

    def _is_look(self, facts: Any) -> bool:
        """Of a pass in which no step was taken."""
        restored_step = positions.training.resumed_own_loop_at
        is_short = facts["batches"] <= (consumers.LOOK_IN_A_WORKER if facts["loaders"] else 1)
        if not facts["is_exhausted"]:
            return bool(is_short or (restored_step is not None and not facts["is_read"]))
        # A worker reads ahead, even to the end. But where a step is a batch, training would have taken one.
        return bool(is_short and facts["loaders"] and restored_step == self._start_step)

    def _facts(self, number: int) -> Any:
        return self._shared("passes")[number % _REMEMBERED_PASSES]

    @property
    def _workers(self) -> Any:
        return self._shared("workers")

    @property
    def _common(self) -> Any:
        return self._shared("common")

    def _shared(self, name: str) -> Any:
        return self._memory.numpy().view(_LAYOUT)[name][0]
