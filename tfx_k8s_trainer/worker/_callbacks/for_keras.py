"""`fit` of tf_keras, and of Keras 3 on JAX or TensorFlow. The variables are saved by the backend's own library."""

from __future__ import annotations

import sys
from typing import Any

from tfx_k8s_trainer.worker._callbacks import saves


def callback_for(model: Any, keeper: saves.Saves) -> Any:
    homes = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    name = next((name for name in ("tf_keras", "keras") if name in homes), None)
    if name is None:
        raise TypeError(f"worker.keras_callback takes the Keras model first, not a {type(model).__name__}.")
    if not model.built or getattr(model, "optimizer", None) is None:
        raise ValueError("worker.keras_callback restores the model's variables, so build and compile the model first.")
    keras = sys.modules[name]
    backend = keras.backend.backend()
    if backend not in ("jax", "tensorflow"):
        raise ValueError(f"worker.keras_callback does not know Keras's {backend} backend. Use worker.Checkpoints.")
    variables = _JaxVariables(model) if backend == "jax" else _TensorFlowVariables(model, name)
    return type("Callback", (_Hooks, keras.callbacks.Callback), {})(model, variables, keeper)


class _JaxVariables:
    def __init__(self, model: Any) -> None:
        if not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
        self._variables = [*model.variables, *model.optimizer.variables]

    def state(self, position: list[int]) -> Any:
        return {"variables": [variable.value for variable in self._variables], "position": position}

    def restored(self, state: Any) -> list[int]:
        for variable, value in zip(self._variables, state["variables"]):
            variable.assign(value)
        return list(state["position"])

    def idle(self, state: Any, batches: Any) -> Any:
        return {}, state


class _TensorFlowVariables:
    """Without those of metrics, which start again with each epoch."""

    def __init__(self, model: Any, library: str) -> None:
        import tensorflow as tf

        with model.distribute_strategy.scope():
            if not getattr(model.optimizer, "built", False):
                model.optimizer.build(model.trainable_variables)
        if library == "keras":
            variables = [variable.value for variable in [*model.variables, *model.optimizer.variables]]
        else:
            variables = [*model.weights, *model.optimizer.variables]
        self._position = tf.Variable([0, 0], dtype=tf.int64)
        self._state = {"variables": variables, "position": self._position}

    def state(self, position: list[int]) -> Any:
        self._position.assign(position)
        return self._state

    def restored(self, state: Any) -> list[int]:
        return [int(number) for number in self._position.numpy()]

    def idle(self, batches: Any) -> Any:
        return {}


class _Hooks:
    """`fit` can begin at any epoch but not within one, so the batches that were done pass without training."""

    model: Any

    def __init__(self, model: Any, variables: _JaxVariables | _TensorFlowVariables, keeper: saves.Saves) -> None:
        super().__init__()
        self._variables, self._saves, self._trained = variables, keeper, model
        state, self.step = keeper.restore(variables.state([0, 0]))
        self.epoch, self._batches_done = variables.restored(state) if self.step else (0, 0)
        self._train_function: Any = None
        self._first_batch = 0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._batches_done:
            saves.check_resumed(epoch == self.epoch, self.step, "Call fit with initial_epoch=callback.epoch.")
            self._train_function, self._trained.train_function = self._trained.train_function, self._variables.idle
        self.epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._first_batch = batch
        if batch >= self._batches_done:
            self._stop_idling()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._train_function:
            return
        self.step += batch + 1 - self._first_batch
        is_wanted = self._saves.wants_one(self.step)
        saves.report(logs)
        if is_wanted:
            self.model  # noqa: B018  # under JAX, asking for it puts the newest values back into its variables
            self._saves.save(self.step, self._variables.state([self.epoch, batch + 1]))
        self._saves.stop_if_asked()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._stop_idling()
        saves.report(logs)

    def on_train_end(self, logs: Any = None) -> None:
        self._saves.wait()

    def _stop_idling(self) -> None:
        if self._train_function:
            self._trained.train_function, self._train_function, self._batches_done = self._train_function, None, 0
