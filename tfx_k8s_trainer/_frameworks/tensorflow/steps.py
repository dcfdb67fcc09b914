"""One step of Keras's `fit`, `evaluate` or `predict` on the group. Both libraries' step functions are made of these."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx

from tfx_k8s_trainer._frameworks.tensorflow import calls, feed, group, program, rehearsal, shares, whole_batch
from tfx_k8s_trainer._frameworks.tensorflow.group import Topic
from tfx_k8s_trainer._frameworks.tensorflow.library import Library
from tfx_k8s_trainer._protocol.causes import TaskError

_CURE = (
    "Let a Keras model compute each row by itself, and do what needs the whole batch in the loss or in train_step. "
    "Or set num_workers to 1."
)


class LocalStep:
    """Runs `step` on the whole batch, without the other ranks."""

    def __init__(self, library: Library, model: Any, step: Callable[[Any], Any]) -> None:
        self._library = library
        self._model = model
        self._strategy = model.distribute_strategy
        status = ag_ctx.Status.ENABLED if library.converts_steps and not model.run_eagerly else ag_ctx.Status.DISABLED
        self._step = tf.__internal__.autograph.tf_convert(step, ag_ctx.ControlStatusCtx(status))
        self._on_whole_batch = self._compiled(self._step)

    def run_all(self, batches: list[Any]) -> Any:
        """The results for all these batches, one after the other. Raises StopIteration if there is none."""
        if not batches:
            raise StopIteration
        program.current().reporter.note_progress()
        results = [self._on_whole_batch(tf.nest.map_structure(feed.as_tensor, batch)) for batch in batches]
        return results[0] if len(results) == 1 else tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *results)

    def _compiled(self, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def run(batch: Any) -> Any:
            return self._run_on_replicas(step, batch)

        if self._model.run_eagerly:
            return run
        compiled: Callable[[Any], Any] = tf.function(run, autograph=False, reduce_retracing=True)
        return compiled

    def _run_on_replicas(self, step: Callable[[Any], Any], batch: Any) -> Any:
        with whole_batch.scope():
            results = self._strategy.run(tf.autograph.experimental.do_not_convert(step), args=(batch,))
        return self._strategy.experimental_local_results(results)[0]


class SharedStep(LocalStep):
    """Runs `step` on the whole batch, with the model's calls shared among all replicas of the group."""

    def __init__(self, library: Library, model: Any, step: Callable[[Any], Any], *, is_training: bool) -> None:
        super().__init__(library, model, step)
        self._plain_step = step
        self._is_training = is_training
        self._replicas = self._strategy.num_replicas_in_sync
        self._plans: dict[tuple[object, ...], calls.Plan | str] = {}
        self._is_shared: bool | None = None  # until it is rehearsed
        self._on_shares = self._compiled(self._step_on_shares)

    def run_several(self, batches: Iterator[Any], steps: int) -> Any:
        """The logs of the last step. Raises StopIteration if there was no batch at all."""
        if not isinstance(batches, feed.Reader):  # from train_on_batch or test_on_batch
            batches = feed.WholeReader(batches)
        logs = self._run(batches.read(self._needs_only_own_inputs()))
        for _ in range(steps - 1):
            try:
                batch = batches.read(self._needs_only_own_inputs())
            except StopIteration:
                break
            logs = self._run(batch)
        return logs

    def _run(self, batch: Any) -> Any:
        rows = feed.count_rows(batch)
        has_enough_rows = rows >= self._replicas
        if self._is_shared is None and has_enough_rows:
            self._is_shared = self._rehearse(batch)
        is_shared = bool(self._is_shared) and has_enough_rows
        logs = self._on_shares(batch) if is_shared else self._on_whole_batch(batch)
        me = program.current()
        me.reporter.note_progress()
        if self._is_training:
            start, stop = shares.bounds(rows, me.rank, me.ranks) if is_shared else (0, rows)
            me.steps += 1
            me.rows += rows
            me.own_rows += stop - start
        return logs

    def _needs_only_own_inputs(self) -> bool:
        return bool(self._is_shared) and self._library.has_stock_steps(self._model)

    def _step_on_shares(self, batch: Any) -> Any:
        with calls.handled_by(calls.Sharing(self._library, self._plans, self._replicas)):
            return self._step(batch)

    def _rehearse(self, batch: Any) -> bool:
        def rehearse(batch: Any) -> None:
            rehearsal.Rehearsal(self._library, self._plans, self._replicas).run(self._model, self._plain_step, batch)

        with rehearsal.leaving_no_trace():
            self._run_on_replicas(rehearse, batch)
        # Rounding may decide a close case differently on another machine.
        chiefs = group.from_chief(Topic.REHEARSING_A_STEP, list(self._plans.values()))
        self._plans.update(zip(self._plans, chiefs))

        if any(isinstance(plan, calls.Plan) for plan in chiefs):
            return True
        if self._is_training:
            reason = chiefs[0] if chiefs else f"the train_step of {type(self._model).__name__} calls no Keras model"
            raise TaskError("invalid", f"cannot share a batch among the workers: {reason}", _CURE)
        return False
