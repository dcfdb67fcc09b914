"""`worker.Checkpoints`. The ranks agree through the coordinator when to save and what to restore.

A format module writes the files, and the checkpoint store commits them.
"""

from __future__ import annotations

import importlib
import operator
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from tfx_k8s_trainer import _durations
from tfx_k8s_trainer._debug import swallowed
from tfx_k8s_trainer.worker import _session
from tfx_k8s_trainer.worker._checkpoints import replicas, store
from tfx_k8s_trainer.worker._context import context

_State = TypeVar("_State")


class Format(Protocol):
    def save(self, folder: str, state: Any) -> Callable[[], object]:
        """Returns once the state may change again. The result waits until this rank's part is written."""

    def restore(self, folder: str, state: Any) -> Any:
        """Raises store.MisfitError if it was saved from another model."""

    def weights(self, state: Any) -> replicas.Weights:
        """Samples of what should be the same on all ranks."""


class Checkpoints:
    """Saves to `context().checkpoint_dir`, atomically and in the background. Every rank makes the same calls.

    Args:
        every: The time between saves, in seconds or like "10m", which is the default.
        every_steps: The steps between saves, instead.
        keep: How many stay.
    """

    def __init__(self, every: float | str | None = None, *, every_steps: int | None = None, keep: int = 2) -> None:
        if every is not None and every_steps is not None:
            raise ValueError("Give Checkpoints either every or every_steps.")
        for name, count in (("every_steps", every_steps), ("keep", keep)):
            if count is not None and operator.index(count) < 1:
                raise ValueError(f"{name} must be at least 1, not {count}.")
        self._seconds, self._every_steps, self._keep = (
            _durations.seconds("10m" if every is None else every),
            every_steps,
            keep,
        )
        self._me = context()
        self._format: Format | None = None
        self._saving: threading.Thread | None = None
        self._error: BaseException | None = None
        self._saved_step, self._saved_at = 0, time.monotonic()
        self._looked: tuple[int, float] | None = None
        self._next_look = self._last_step = 0
        self._is_stopping = False

    def restore(self, state: _State) -> tuple[_State, int]:
        """The latest whole checkpoint and its step; without one, the same state and 0."""
        me = self._me
        found = {each.order: each for each in store.committed(me.checkpoint_dir)}
        while (latest := -_session.all_reduce_min("restore", -max(found, default=-1))) >= 0:
            saved = found.pop(latest, None)
            flaw = store.flaw(saved, me.rank, me.world_size) if saved else "this rank cannot see it"
            if flaw:
                _session.warn(f"The checkpoint {saved.folder if saved else latest} is passed over: {flaw}.")
            if _session.all_reduce_min("whole", not flaw) and saved:
                return self._load(saved, state), saved.step
        return state, 0

    def step(self, step: int, state: Any) -> None:
        """Call it after each step. On a preemption, a resize or a stop it saves, and leaves the training function."""
        if self._poll(step := operator.index(step)):
            self.save(step, state)
        self._stop_if_asked()

    def save(self, step: int, state: Any) -> None:
        """Starts a save now, after any that is still being written."""
        self.wait()
        if step == self._saved_step:
            return
        if _session.holds_a_replica():
            self._compare_ranks(step, state)
        token = _session.all_reduce_min("name", int.from_bytes(os.urandom(4), "big"))
        folder = store.folder_for(self._me.checkpoint_dir, step, token)
        written = self._format_of(state).save(folder, state)
        self._saved_step, self._saved_at = step, time.monotonic()
        self._saving = threading.Thread(target=self._commit, args=(folder, step, written), name="worker.Checkpoints")
        self._saving.start()

    def wait(self) -> None:
        """Until the last save is whole. Raises its error."""
        while self._saving and self._saving.is_alive():
            self._saving.join(1)
            _session.note_progress()
        error, self._error = self._error, None
        if error:
            raise error

    def _poll(self, step: int) -> bool:
        """Whether to save now."""
        self._is_stopping = _session.preempted()
        _session.report(step)
        if self._error:
            self.wait()
        return self._is_stopping or self._is_due(step)

    def _stop_if_asked(self) -> None:
        if self._is_stopping:
            self.wait()
            raise _session.StopTraining

    def _compare_ranks(self, step: int, state: Any) -> None:
        form, weights = self._format_of(state), replicas.Weights({})
        with swallowed(Exception):  # state that cannot be sampled is no evidence
            weights = form.weights(state)
        replicas.check(weights, step)

    def _load(self, saved: store.Saved, state: Any) -> Any:
        try:
            state = self._format_of(state).restore(saved.folder, state)
        except store.MisfitError as error:
            cure = "Choose another checkpoint_dir, or remove that one's checkpoints."
            raise ValueError(f"The checkpoint {saved.folder} does not fit this model: {error}. {cure}") from None
        self._saved_step = saved.step
        return state

    def _is_due(self, step: int) -> bool:
        if self._every_steps:
            last, self._last_step = self._last_step or step - 1, step  # a caller may advance by several steps
            return step // self._every_steps != last // self._every_steps
        if step < self._next_look:
            return False
        # Clocks differ, so the ranks agree on the step at which to look again: halfway there, by the latest pace.
        now, before = time.monotonic(), self._looked
        left = self._saved_at + self._seconds - now
        steps = left / max((now - before[1]) / max(step - before[0], 1), 1e-6) / 2 if before else 1
        ahead = _session.all_reduce_min("due", 0 if left <= 0 else max(1, min(int(steps), 1000)))
        self._looked, self._next_look = (step, now), step + ahead
        return ahead == 0

    def _commit(self, folder: str, step: int, written: Callable[[], object]) -> None:
        try:
            written()
        except BaseException as error:  # PyTorch's is no Exception
            self._error = error
        if _session.all_reduce_min("written", self._error is None) and self._me.is_chief:
            try:
                store.commit(self._me.checkpoint_dir, folder, step, self._keep)
            except Exception as error:
                self._error = error
        _session.all_reduce_min("committed", 0)  # so that `wait` means the same on every rank
        if self._error:
            _session.warn(f"The checkpoint of step {step:,} was not saved: {type(self._error).__name__}.")

    def _format_of(self, state: Any) -> Format:
        if self._format is None:
            self._format = importlib.import_module(f"{__package__}.for_{_framework_of(state)}").Format()
        return self._format


def _framework_of(state: Any) -> str:
    parts = state.values() if isinstance(state, dict) else ()
    homes = {kind.__module__.partition(".")[0] for part in parts for kind in type(part).__mro__}
    if framework := next((name for name in ("torch", "tensorflow") if name in homes), None):
        return framework
    if "jax" in sys.modules:
        return "jax"
    raise TypeError(
        "The state must be a dict of PyTorch modules and optimizers or of TensorFlow objects, or a JAX pytree."
    )
