"""The chaos run's network in JAX, on global arrays, with Adam and a schedule."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tfx_k8s_trainer import worker
from training import DROPOUT, FEATURES, HIDDEN_UNITS

jax.config.update("jax_enable_x64", True)
_OPTIMIZER = optax.adam(optax.exponential_decay(0.003, 1, 0.999))


def _initial_state():
    weights = 0.5 * jax.random.normal(jax.random.key(0), (FEATURES + 1, HIDDEN_UNITS))
    return {"weights": weights, "optimizer": _OPTIMIZER.init(weights), "key": jax.random.key(1)}


@jax.jit
def _learn(state, batch):
    key, dropout_key = jax.random.split(state["key"])
    inputs = batch["x"] * (jax.random.uniform(dropout_key, [FEATURES]) > DROPOUT)

    def mean_loss(weights):
        return jnp.mean((jnp.tanh(inputs @ weights[:FEATURES]) @ weights[FEATURES] - batch["y"]) ** 2)

    loss, gradient = jax.value_and_grad(mean_loss)(state["weights"])
    update, optimizer = _OPTIMIZER.update(gradient, state["optimizer"])
    return {"weights": state["weights"] + update, "optimizer": optimizer, "key": key}, loss


class Model:
    def __init__(self, seed, group):
        self._mesh = Mesh(np.array(jax.devices()), ("rows",))

    def initial_state(self):
        return jax.jit(_initial_state, out_shardings=NamedSharding(self._mesh, PartitionSpec()))()

    def learn(self, state, batch):
        return _learn(state, worker.jax_arrays(batch, NamedSharding(self._mesh, PartitionSpec("rows"))))

    def weights(self, state):
        return np.asarray(state["weights"]).ravel().tolist()
