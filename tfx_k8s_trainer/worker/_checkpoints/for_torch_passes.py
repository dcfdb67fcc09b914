"""One pass over a PyTorch DataLoader: what seeded it, and how far it has come.

`for_torch_loaders` tells it what the loader does. A pass of a resumed run may be given the seeds of a saved one.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from tfx_k8s_trainer._debug import swallowed
from tfx_k8s_trainer.worker._checkpoints import generators, ranks, tree

States = dict[str, bytes]  # of random generators, by name


class SavedPass(NamedTuple):
    batches: int
    is_held: bool  # the loop had not left it
    is_open: bool  # and had more of it to read
    is_whole: bool  # it had come to its end
    at_start: States
    at_first_index: States
    at_save: States
    first_indexes: int | None
    first_values: frozenset[int]


class LoaderPass:
    def __init__(self, loader: Any) -> None:
        self.own_generators = _generators_of(loader)
        self.batches = 0
        self.batches_at_last_step = 0
        self.is_exhausted = False
        self.is_read_with_gradients = False
        self.first_indexes: int | None = None  # a digest
        self.first_values: frozenset[int] = frozenset()  # a digest of each tensor, unless loading drew numbers
        self.seeds_at_start: States = {}  # these two are given, to repeat a pass
        self.seeds_at_first_index: States = {}
        self.takes_back_workers_seed = False
        self._at_start: States = {}
        self._at_first_index: States = {}
        self._after_first_index: States = {}
        self._iterator: Callable[[], Any] = lambda: None

    @property
    def is_held(self) -> bool:
        return self._iterator() is not None and not self.is_exhausted

    def begin(self, make_iterator: Callable[[], Any]) -> Any:
        """The loader draws the seed of its workers here."""
        with self._drawing_from(self.seeds_at_start):
            self._at_start = self._capture()
            iterator = make_iterator()
        self._iterator = weakref.ref(iterator)
        self._after_first_index = self._capture()
        return iterator

    def next_indexes(self, read: Callable[[], Any]) -> Any:
        """A sampler draws its order when it is first asked."""
        if self._at_first_index:
            return read()
        if self.takes_back_workers_seed:
            self.put_back(self._at_start)
        with self._drawing_from(self.seeds_at_first_index):
            self._at_first_index = self._capture()
            indexes = read()
        self._after_first_index = self._capture()
        self.first_indexes = _digest_of_indexes(indexes)
        return indexes

    def next_batch(self, read: Callable[[], Any]) -> Any:
        try:
            batch = read()
        except StopIteration:
            self.is_exhausted = True
            raise
        self.batches += 1
        self.is_read_with_gradients = torch.is_grad_enabled()
        if self.batches == 1 and self._capture() == self._after_first_index:
            self.first_values = _digests_of_tensors(batch)
        return batch

    def has_rows_of(self, saved: SavedPass) -> bool:
        """The same indexes give other rows if the program has moved the dataset itself."""
        are_comparable = self.first_values and saved.first_values
        has_other_values = are_comparable and self.first_values.isdisjoint(saved.first_values)
        return self.first_indexes == saved.first_indexes and not has_other_values

    def own_states(self) -> States:
        return self.own_part_of(self._capture())

    def own_part_of(self, states: States) -> States:
        return {name: state for name, state in states.items() if name in self.own_generators}

    def put_back(self, states: States) -> None:
        generators.put_back(states, self.own_generators)

    def follow(self, saved: SavedPass, loader: Any) -> None:
        """Puts the loader's own generators where the saved pass would have left them."""
        at_save = self.own_part_of(saved.at_save)
        if saved.is_held:  # a sampler draws once more when it is asked beyond its last batch
            with _global_generators_kept():
                self.put_back(saved.at_first_index)
                indexes = iter(loader._index_sampler)
                read = sum(1 for _ in itertools.islice(indexes, saved.batches))
                if read == saved.batches and self.own_states() == at_save and next(indexes, None) is None:
                    return
        self.put_back(at_save)

    def to_save(self, last_length: int | None) -> SavedPass:
        """A loop may leave each pass early, so one that has come as far as the last counts as over."""
        is_open = self.is_held and self.batches not in (last_length, self._length())
        return SavedPass(
            batches=self.batches,
            is_held=self.is_held,
            is_open=is_open,
            is_whole=self.is_exhausted or (self.is_held and not is_open),
            at_start=self._at_start,
            at_first_index=self._at_first_index,
            at_save=self._capture(),
            first_indexes=self.first_indexes,
            first_values=self.first_values,
        )

    def _length(self) -> int | None:
        with _global_generators_kept(), swallowed(Exception):  # a sampler may have none, or draw to find it
            return len(self._iterator())
        return None

    def _capture(self) -> States:
        return generators.capture(self.own_generators)

    @contextlib.contextmanager
    def _drawing_from(self, states: States) -> Iterator[None]:
        if not states:
            yield
            return
        with _global_generators_kept():
            self.put_back(states)
            yield


@contextlib.contextmanager
def _global_generators_kept() -> Iterator[None]:
    before = generators.capture()
    try:
        yield
    finally:
        if generators.capture() != before:
            generators.put_back(before, {})


def _generators_of(loader: Any) -> dict[str, generators.Access]:
    """Only with PyTorch's own samplers, as another may keep its generator in its own way."""
    samplers = [loader.sampler]
    if loader.batch_sampler is not None:
        samplers = [loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)]
    if not all(type(sampler).__module__.startswith("torch.utils.data") for sampler in samplers):
        return {}
    found = {"loader": loader.generator, "sampler": getattr(samplers[-1], "generator", None)}
    return {name: access for name, generator in found.items() if (access := generators.access_to(generator))}


def _digest_of_indexes(indexes: Any) -> int:
    return ranks.digest(indexes.tolist() if hasattr(indexes, "tolist") else indexes)


def _digests_of_tensors(batch: Any) -> frozenset[int]:
    """Of those that differ from row to row, as a mask of ones says nothing about the rows."""
    digests = set()
    for _, part in tree.walk(batch):
        if isinstance(part, torch.Tensor):
            with swallowed(Exception):  # one that cannot be read is no evidence
                if len(part) == 1 or (part != part[:1]).any():
                    content = part.detach().cpu().contiguous().view(torch.uint8).numpy()
                    digests.add(ranks.digest(part.shape, content))
    return frozenset(digests)
