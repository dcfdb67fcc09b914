"""One step of Keras's `fit`, `evaluate` or `predict` on the group. Both libraries' step functions are made of these."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx

from tfx_k8s_trainer._frameworks.tensorflow import calls, feed, group, program, shares, whole_batch, wide_outputs
from tfx_k8s_trainer._frameworks.tensorflow.group import Topic
from tfx_k8s_trainer._frameworks.tensorflow.library import Library
from tfx_k8s_trainer._frameworks.tensorflow.rehearsal import Rehearsal
from tfx_k8s_trainer._frameworks.tensorflow.stage import Stage
from tfx_k8s_trainer._protocol.causes import TaskError

_CONFIRMING_STEP = 3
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
        is_function = isinstance(step, tf.types.experimental.PolymorphicFunction)
        if is_function:  # an optimizer cannot update from within a function that the replica calls
            step = step.python_function  # type: ignore[attr-defined]
        self._plain_step = step
        is_converted = (library.converts_steps or is_function) and not model.run_eagerly
        status = ag_ctx.Status.ENABLED if is_converted else ag_ctx.Status.DISABLED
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
        self._is_training = is_training
        self._replicas = self._strategy.num_replicas_in_sync
        self._plans: calls.Plans = {}
        self._is_shared = False
        self._most_rows = 0
        self._full_batches = 0  # with enough rows to share
        self._on_shares = self._compiled(self._step_on_shares)

    def run_several(self, batches: Iterator[Any], steps: int) -> Any:
        """The logs of the last step. Raises StopIteration if there was no batch at all."""
        if not isinstance(batches, feed.BatchReader):  # from train_on_batch or test_on_batch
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
        self._most_rows = max(self._most_rows, rows)
        # A short batch is not cut into single rows, which a model may squeeze away.
        has_enough_rows = rows >= max(self._replicas, min(2 * self._replicas, self._most_rows))
        if has_enough_rows:
            self._full_batches += 1
            if self._full_batches == 1:
                self._rehearse(batch)
            elif self._full_batches == _CONFIRMING_STEP and self._is_training:
                self._confirm(batch)
        is_shared = self._is_shared and has_enough_rows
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
        return self._is_shared and self._library.has_stock_steps(self._model)

    def _step_on_shares(self, batch: Any) -> Any:
        is_row_by_row = wide_outputs.are_read_row_by_row(self._library, self._model)
        sharing = wide_outputs.KeepingWideOutputs if is_row_by_row else calls.Sharing
        with calls.handled_by(sharing(self._library, self._plans, self._replicas)):
            return self._step(batch)

    def _rehearse(self, batch: Any) -> None:
        plans = self._try_plans(batch)
        self._plans.update(plans)
        self._is_shared = any(isinstance(plan, calls.Joins) for plan in plans.values())
        if self._is_training and not self._is_shared:
            name = type(self._model).__name__
            _refuse(next(iter(plans.values()), f"the train_step of {name} calls no Keras model"))

    def _confirm(self, batch: Any) -> None:
        """Weights that begin at zero may have hidden a layer from the first rehearsal."""
        for key, plan in self._try_plans(batch).items():
            if isinstance(plan, str) and isinstance(self._plans.get(key), calls.Joins):
                _refuse(plan)

    def _try_plans(self, batch: Any) -> calls.Plans:
        of_replicas: list[calls.Plans] = []

        def rehearse(batch: Any) -> None:
            replica = Rehearsal(self._library, stage, self._replicas)
            of_replicas.append(replica.plans)
            replica.run(self._model, self._plain_step, batch)

        with Stage() as stage:
            self._run_on_replicas(rehearse, batch)
        # Rounding may decide a close case differently on another machine.
        chiefs = group.from_chief(Topic.REHEARSING_A_STEP, list(of_replicas[0].values()))
        return dict(zip(of_replicas[0], chiefs))


def _refuse(reason: object) -> None:
    raise TaskError("invalid", f"cannot share a batch among the workers: {reason}", _CURE)
