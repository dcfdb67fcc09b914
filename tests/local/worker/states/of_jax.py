"""JAX's drawn programs, and its special cases. Each public function but `make` is a test."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from drawn import Program, error_of, first_call, new_folder, round_trip

from tfx_k8s_trainer.worker._checkpoints import for_jax

_SCHEDULES = [optax.constant_schedule(0.05), optax.cosine_decay_schedule(0.05, 5)]
_OPTIMIZERS = [
    optax.adam,
    lambda rate: optax.sgd(rate, 0.9),
    lambda rate: optax.MultiSteps(optax.adamw(rate), 2),
    optax.inject_hyperparams(optax.rmsprop),
]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _TrainState:
    weights: dict
    moments: object
    optimizer: object = dataclasses.field(metadata={"static": True})


@jax.jit
def _gradients(weights, key):
    def loss(weights):
        return (jax.random.normal(key, [4, 3], weights["kernel"].dtype) @ weights["kernel"] - 1).var()

    return jax.value_and_grad(loss)(weights)


def make(chance):
    dtype = chance.choice([jnp.float32, jnp.bfloat16])
    optimizer = chance.choice(_OPTIMIZERS)(chance.choice(_SCHEDULES))
    weights = {"kernel": jnp.ones([3, 2], dtype), "empty": jnp.zeros([0, 2], dtype)}

    def learn(parts, step):
        state = parts["state"]
        parts["key"], key = jax.random.split(parts["key"])
        parts["best"], gradients = _gradients(state.weights, key)
        updates, moments = optimizer.update(gradients, state.moments, state.weights)
        parts["state"] = _TrainState(optax.apply_updates(state.weights, updates), moments, optimizer)
        parts["weak"] *= 0.9
        parts["total"] += parts["best"] * parts["weak"]  # begins as an integer
        parts["counts"] = parts["counts"] + 2**40

    def show(parts):
        arrays = jax.tree.leaves([parts["state"], parts["weak"], parts["total"], parts["counts"]])
        return [(np.asarray(array).tobytes(), str(array.dtype)) for array in arrays]

    parts = {
        "state": _TrainState(weights, optimizer.init(weights), optimizer),
        "key": chance.choice([jax.random.key, jax.random.PRNGKey])(0),
        "weak": jnp.array(1.0),
        "total": jnp.array(0),
        "counts": np.zeros(2, np.int64),
    }
    return Program(parts, learn, show)


def an_object_with_a_state_dict_is_restored_in_place():
    class Position:
        def __init__(self, row):
            self.row = row

        def state_dict(self):
            return {"row": self.row}

        def load_state_dict(self, state):
            self.row = state["row"]

    given = Position(0)
    round_trip([jnp.ones(2), Position(jnp.array(5))], [jnp.ones(2), given])
    assert given.row == 5


def what_cannot_come_back_is_refused_and_another_model_is_a_misfit():
    assert "restore rule: " in error_of(first_call, {"weights": jnp.ones(2), "rule": lambda: 0})
    assert "shape (2,), not (3,)" in error_of(round_trip, [jnp.ones(2)], [jnp.ones(3)])
    assert "the model lacks" in error_of(round_trip, {"a": jnp.ones(2), "b": jnp.ones(2)}, {"a": jnp.ones(2)})


def format_1_restores():
    folder = new_folder()
    arrays = {
        "state['weights'][0]": jnp.arange(2.0),
        "state['best']": np.array(0.87),
        "state['key']": jnp.uint32([0, 7]),
    }
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(f"{folder}/state", arrays)
    given = {"weights": [jnp.zeros(2)], "best": 0, "key": jax.random.key(0)}
    state = for_jax.Format(given).restore(folder, given)
    assert (state["weights"][0].tolist(), state["best"]) == ([0, 1], 0.87)
    assert state["key"] == jax.random.key(7)
