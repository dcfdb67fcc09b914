"""Takes back the number that a DataLoader draws from PyTorch's global generator whenever a pass begins.

A resumed run begins a pass where the undisturbed one was within its own, so that draw would shift all later dropout.
"""

from __future__ import annotations

import os
import weakref

import torch

from tfx_k8s_trainer.worker._data import positions


class SeedDraw:
    """Made after the restore, with the dataset. It acts only before the first step, and only on exactly that draw."""

    def __init__(self, *, is_within_epoch: bool) -> None:
        generator = torch.Generator()
        generator.set_state(torch.get_rng_state())
        if not is_within_epoch:  # the undisturbed run begins a pass here too
            _draw_seed(generator)
        self._right = bytes(generator.get_state().tolist())
        _draw_seed(generator)
        self._shifted = bytes(generator.get_state().tolist())
        self._process = os.getpid()
        _waiting.add(self)

    def take_back(self) -> None:
        training = positions.training
        if training.steps_taken or training.ignores_start_step or os.getpid() != self._process:
            return
        if bytes(torch.get_rng_state().tolist()) == self._shifted:
            torch.set_rng_state(torch.tensor(list(self._right), dtype=torch.uint8, device="cpu"))


def _draw_seed(generator: torch.Generator) -> None:
    torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)


def _before_fork() -> None:
    """A loader with workers tells the dataset nothing in this process."""
    for draw in list(_waiting):
        draw.take_back()


_waiting: weakref.WeakSet[SeedDraw] = weakref.WeakSet()
os.register_at_fork(before=_before_fork)
