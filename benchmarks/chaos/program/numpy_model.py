"""The chaos run's network in NumPy. It starts in a moment and takes little memory, so any fault can be put into it."""

import numpy as np

from training import DROPOUT, FEATURES, HIDDEN_UNITS


class Model:
    def __init__(self, seed, group):
        self._group = group
        np.random.seed(seed)  # noqa: NPY002  # the global generator is one of the things that must resume

    def initial_state(self):
        weights = np.random.default_rng(0).normal(0, 0.5, (FEATURES + 1, HIDDEN_UNITS))
        return {"weights": weights, "momentum": np.zeros_like(weights), "rate": 0.02}

    def learn(self, state, batch):
        inputs = batch["x"] * (np.random.random(FEATURES) > DROPOUT)  # noqa: NPY002
        first_layer = state["weights"][:FEATURES]
        second_layer = state["weights"][FEATURES]
        hidden = np.tanh(inputs @ first_layer)
        errors = hidden @ second_layer - batch["y"]
        before_tanh = np.outer(errors, second_layer) * (1 - hidden**2)
        gradient = 2 * np.vstack([inputs.T @ before_tanh, errors @ hidden]) / len(errors)
        momentum = 0.9 * state["momentum"] + np.mean(self._group.all_gather(gradient.tolist()), axis=0)
        weights = state["weights"] - state["rate"] * momentum
        return {"weights": weights, "momentum": momentum, "rate": state["rate"] * 0.999}, np.mean(errors**2)

    def weights(self, state):
        return state["weights"].ravel().tolist()
