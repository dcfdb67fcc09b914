"""What the patches need to know of a Keras library. Keras 3 and tf_keras each make one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple


class Library(NamedTuple):
    keras: Any  # the module
    batch_norm: type  # the base of all its BatchNorm layers
    converts_steps: bool  # with AutoGraph
    added_losses: Callable[[Any], list[Any]]  # the very list in which a layer keeps what it passed to `add_loss`
    losses_and_metrics: Callable[[Any], Any]  # as they were given to a model's `compile`
    tensorflow_variable: Callable[[Any], Any]  # of a layer's weight

    def batch_norms(self, model: Any) -> list[Any]:
        return [layer for layer in model._flatten_layers() if isinstance(layer, self.batch_norm)]

    def statistics(self, batch_norms: list[Any]) -> list[Any]:
        """The variables in which these layers keep their moving averages."""
        weights = [weight for layer in batch_norms for weight in layer.weights]
        return [self.tensorflow_variable(weight) for weight in weights if not weight.trainable]

    def has_stock_steps(self, model: Any) -> bool:
        """Then `x` goes to one call of the model, and nowhere else."""
        names = ("train_step", "test_step", "compute_loss", "compute_metrics")
        return all(getattr(getattr(model, name), "__func__", None) is getattr(self.keras.Model, name) for name in names)
