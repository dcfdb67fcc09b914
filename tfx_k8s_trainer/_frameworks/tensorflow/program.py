"""What the patches know of the program in this rank. The adapter fills it in and reads it; it needs no TensorFlow."""

from __future__ import annotations

from tfx_k8s_trainer._frameworks import Reporter


class Program:
    def __init__(self, rank: int, ranks: int, seed: int, reporter: Reporter) -> None:
        self.rank = rank
        self.ranks = ranks
        self.seed = seed
        self.reporter = reporter
        self.has_used_strategy = False  # it has made a variable or run a function under one that spans the group
        self.collectives = 0  # begun so far, counting the joining of the group
        self.steps = 0  # of training, by Keras, over all models
        self.rows = 0  # in the whole batches of those steps
        self.own_rows = 0  # in this rank's shares of them

    @property
    def is_chief(self) -> bool:
        return self.rank == 0


_current: Program | None = None


def begin(program: Program) -> None:
    global _current  # noqa: PLW0603
    _current = program


def has_begun() -> bool:
    return _current is not None


def current() -> Program:
    assert _current is not None
    return _current
