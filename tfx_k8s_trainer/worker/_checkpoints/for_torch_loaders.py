"""Follows the program's own PyTorch DataLoaders, so that a loop of its own resumes in the middle of a pass.

Until a resumed run trains, each pass of a loader gets the seeds of the one that was open at the save. A loop that skips
the batches that were done is thus exact, and one that is seen to train on them again fails.
"""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils.data import dataloader

from tfx_k8s_trainer._debug import swallowed
from tfx_k8s_trainer.worker._checkpoints.for_torch_passes import LoaderPass, SavedPass, States
from tfx_k8s_trainer.worker._context import context, origin

_VERSION = 1
_MOST_LOADERS = 32  # a program may make one of another length for each step
_Name = tuple[Any, ...]  # what a loader reads, and its number among those that read the same


class _History:
    """Of all passes of one loader, over restarts. A program may also make that loader anew for each epoch."""

    _KEPT = ("last_length", "steps_fed", "is_stepped_within", "feeds_each_step", "first_indexes", "first_own_states")

    def __init__(self) -> None:
        self.latest: LoaderPass | None = None
        self.saved: SavedPass | None = None  # until the resumed run has gone on from it
        self.last_length: int | None = None  # of the pass that training read before
        self.steps_fed = 0
        self.is_stepped_within = False  # one pass has fed several steps
        self.feeds_each_step = True
        self.first_indexes: int | None = None  # of the first pass that training read
        self.first_own_states: States | None = None
        self._at_last_step: LoaderPass | None = None
        self._sets_own_generators = False

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> _History:
        history = cls()
        for field in cls._KEPT:
            setattr(history, field, record[field])
        history.saved = SavedPass(**record["pass"])
        return history

    def to_record(self) -> dict[str, Any] | None:
        saved = self.latest.to_save(self.last_length) if self.latest else self.saved
        return saved and {"pass": saved._asdict(), **{field: getattr(self, field) for field in self._KEPT}}

    def new_pass(self, loader: Any) -> LoaderPass:
        new = LoaderPass(loader)
        if self.saved and self.saved.is_open:
            new.seeds_at_start = self.saved.at_start
            new.seeds_at_first_index = self.saved.at_first_index
        elif self.saved:
            self._follow_saved_pass(new, self.saved, loader)
        elif self.first_own_states is None:
            self.first_own_states = new.own_states()
        elif self.first_own_states == new.own_states():  # the program seeds them before each pass
            self.first_own_states = {}
        self.latest = new
        return new

    def note_step(self) -> None:
        latest = self.latest
        if latest is None:
            return
        if latest.batches == latest.batches_at_last_step:
            self.feeds_each_step = self.feeds_each_step and not latest.is_held
            return
        if self._at_last_step is latest:
            self.is_stepped_within = True
        elif self._at_last_step:
            self.last_length = self._at_last_step.batches
        if self.first_indexes is None:
            self.first_indexes = latest.first_indexes
        self.steps_fed += 1
        latest.batches_at_last_step = latest.batches
        self._at_last_step = latest

    def note_batch_before_training(self, read: LoaderPass) -> None:
        """Skipping has drawn numbers, and the loop goes on with those of the save."""
        saved = self.saved
        if not saved or read.batches != saved.batches:
            return
        is_saved_pass = saved.is_open and read.first_indexes == saved.first_indexes
        if is_saved_pass or (saved.is_whole and self.is_stepped_within):
            read.put_back(saved.at_save)

    def fault(self) -> str | None:
        """When training begins. A pass that begins with other rows and skips none was moved by the program."""
        saved = self.saved
        latest = self.latest
        if not (saved and saved.is_open and self.feeds_each_step):
            return None
        if not (latest and latest.is_held and latest.is_read_with_gradients):
            return None
        has_saved_order = latest.first_indexes == saved.first_indexes
        stood = f"its DataLoader had given {saved.batches:,} batches of a pass"
        if latest.batches > saved.batches:
            if has_saved_order:
                return None
            return (
                f"{stood}, and now gives them in another order. Let the order follow from the epoch, as with "
                "set_epoch, or put the sampler's generator in the state as it was when the epoch began"
            )
        may_be_a_look = latest.batches == saved.batches and self.steps_fed < 2
        has_begun_again = latest.has_rows_of(saved) if has_saved_order else latest.first_indexes == self.first_indexes
        if may_be_a_look or not has_begun_again:
            return None
        return (
            f"{stood}, and training has begun again at the first. Skip the batches that were done, as with "
            "itertools.islice(loader, done % len(loader), None) in the resumed epoch, or use worker.torch_dataset"
        )

    def _follow_saved_pass(self, new: LoaderPass, saved: SavedPass, loader: Any) -> None:
        if new.own_generators and self.latest is None:  # unless the program has seeded them for this epoch
            self._sets_own_generators = new.own_states() in (self.first_own_states, new.own_part_of(saved.at_save))
        if self._sets_own_generators:
            new.follow(saved, loader)
        if loader.persistent_workers and loader._iterator is None:
            new.takes_back_workers_seed = True  # the undisturbed run still had its workers, and drew none


class Loaders:
    """Those of map-style datasets, which the training loop's own thread reads."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._histories: dict[_Name, _History] = {}
        self._names: weakref.WeakKeyDictionary[Any, _Name] = weakref.WeakKeyDictionary()
        self._passes: weakref.WeakKeyDictionary[Any, tuple[_History, LoaderPass]] = weakref.WeakKeyDictionary()
        self._beginning: LoaderPass | None = None  # a loader with workers asks its sampler before we have the iterator
        self._series: set[str | None] = set()  # the names of those that were restored
        self._series_at_save: set[str | None] = set()
        self._last_step: int | None = None
        self._is_resuming = False
        self._refuses = False
        self._stock_backward: Callable[..., Any] | None = None

    def note_series(self, name: str | None) -> None:
        """A series that the saved run had not come to, such as the next fold's, shows that its loop is over."""
        self._series.add(name)
        if self._is_resuming and name not in self._series_at_save:
            self.stop_resuming()
            self._histories.clear()

    def to_record(self) -> dict[str, Any]:
        records = {name: record for name, history in self._histories.items() if (record := history.to_record())}
        return {
            "version": _VERSION,
            "run": origin().run_name,
            "step": self._last_step,
            "series": set(self._series),
            "loaders": records,
        }

    def resume(self, record: Mapping[str, Any]) -> None:
        self.stop_resuming()
        if record["version"] != _VERSION or not record["loaders"]:
            return
        self._histories = {name: _History.from_record(each) for name, each in record["loaders"].items()}
        self._series_at_save = record["series"]
        self._last_step = record["step"]
        self._refuses = record["run"] == origin().run_name  # another run may rightly read other batches
        self._is_resuming = True
        self._watch_backward()

    def note_step(self, step: int) -> None:
        if step == self._last_step:  # a save of the step that was just taken, or restored
            return
        self._last_step = step
        if self._is_resuming:
            self._begin_training()
        for history in self._histories.values():
            history.note_step()

    def begin(self, loader: Any, make_iterator: Callable[[], Any]) -> Any:
        if not self._is_in_the_loop() or isinstance(loader.dataset, torch.utils.data.IterableDataset):
            return make_iterator()
        history = self._history_of(loader)
        new = history.new_pass(loader)
        if not self._is_resuming:
            history.saved = None
        outer = self._beginning
        self._beginning = new
        try:
            iterator = new.begin(make_iterator)
        finally:
            self._beginning = outer
        self._passes[iterator] = (history, new)
        return iterator

    def next_indexes(self, iterator: Any, read: Callable[[], Any]) -> Any:
        if not self._is_in_the_loop():
            return read()
        current = self._beginning or self._passes.get(iterator, (None, None))[1]
        return current.next_indexes(read) if current else read()

    def next_batch(self, iterator: Any, read: Callable[[], Any]) -> Any:
        if iterator not in self._passes:
            return read()
        history, current = self._passes[iterator]
        if not self._is_in_the_loop():  # how far a thread has read ahead is chance
            history.latest = history.saved = None
            return read()
        history.latest = current
        batch = current.next_batch(read)
        if self._is_resuming:
            history.note_batch_before_training(current)
        return batch

    def _is_in_the_loop(self) -> bool:
        return threading.get_ident() == self._thread and torch.utils.data.get_worker_info() is None

    def _history_of(self, loader: Any) -> _History:
        name = self._name_of(loader)
        if name not in self._histories:
            if len(self._histories) >= _MOST_LOADERS:
                del self._histories[min(self._histories, key=lambda each: self._histories[each].is_stepped_within)]
            self._histories[name] = _History()
        return self._histories[name]

    def _name_of(self, loader: Any) -> _Name:
        if loader not in self._names:
            rows = None
            with swallowed(Exception):  # with a sampler, a dataset needs no length
                rows = len(loader.dataset)
            classes = [type(part).__name__ for part in (loader.dataset, loader.sampler, loader.batch_sampler)]
            names = ((*classes, rows, loader.batch_size, number) for number in itertools.count())
            taken = set(self._names.values())
            self._names[loader] = next(name for name in names if name not in taken)
        return self._names[loader]

    def _watch_backward(self) -> None:
        """A program may train on many batches before it calls `Checkpoints` again."""
        stock = self._stock_backward = torch.autograd.backward

        @functools.wraps(stock)
        def backward(*arguments: Any, **keywords: Any) -> Any:
            # One on a look at the first batch may only warm up.
            if self._is_resuming and any(each.latest and each.latest.batches > 1 for each in self._histories.values()):
                self._begin_training()
            return stock(*arguments, **keywords)

        torch.autograd.backward = backward

    def _begin_training(self) -> None:
        faults = [fault for history in self._histories.values() if (fault := history.fault())]
        self.stop_resuming()
        if faults and self._refuses:
            raise ValueError(
                f"Training cannot go on from its checkpoint: at the save {faults[0]}. Then go on with resume_from."
            )

    def stop_resuming(self) -> None:
        self._is_resuming = False
        for history in self._histories.values():
            if history.latest or (history.saved and history.saved.is_open):
                history.saved = None
        if self._stock_backward and getattr(torch.autograd.backward, "__wrapped__", None) is self._stock_backward:
            torch.autograd.backward = self._stock_backward
        self._stock_backward = None


_of_attempt: dict[tuple[str, int], Loaders] = {}  # only the latest


def watch() -> Loaders:
    """From now on. A Tuner's trials may follow each other in one process."""
    me = context()
    attempt = (me.checkpoint_dir, me.attempt)
    if attempt not in _of_attempt:
        for earlier in _of_attempt.values():
            earlier.stop_resuming()
        _of_attempt.clear()
        _of_attempt[attempt] = Loaders()
        _patch()
    return _of_attempt[attempt]


@functools.cache
def _patch() -> None:
    _route(dataloader.DataLoader, "__iter__", Loaders.begin)
    _route(dataloader._BaseDataLoaderIter, "_next_index", Loaders.next_indexes)
    _route(dataloader._BaseDataLoaderIter, "__next__", Loaders.next_batch)


def _route(owner: type, name: str, through: Callable[[Loaders, Any, Callable[[], Any]], Any]) -> None:
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def method(instance: Any) -> Any:
        loaders = next(iter(_of_attempt.copy().values()), None)  # any thread may come here
        if loaders is None:
            return stock(instance)
        return through(loaders, instance, functools.partial(stock, instance))

    setattr(owner, name, method)
