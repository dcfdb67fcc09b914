"""A training step of a narrow transformer in JAX. Compiling it takes far longer than running it."""

import jax
import jax.numpy as jnp
import numpy as np

import marking
import stepping
from tfx_k8s_trainer import worker

WIDTH = 64
HEADS = 4
PARTS = {
    "/jax/core/compile/jaxpr_trace_duration": "tracing",
    "/jax/core/compile/jaxpr_to_mlir_module_duration": "lowering",
    "/jax/core/compile/backend_compile_duration": "compiling or loading",
}


def block(weights, tokens):
    query, key, value = jnp.split(jax.nn.standardize(tokens) @ weights["in"], 3, axis=-1)
    heads = (part.reshape(*tokens.shape[:2], HEADS, -1) for part in (query, key, value))
    tokens += jax.nn.dot_product_attention(*heads, is_causal=True).reshape(tokens.shape) @ weights["out"]
    return tokens + jax.nn.gelu(jax.nn.standardize(tokens) @ weights["up"]) @ weights["down"]


def loss(layers, tokens):
    for weights in layers:
        tokens = block(weights, tokens)
    return jnp.square(tokens).mean()


def learn(layers, tokens):
    gradients = jax.lax.pmean(jax.grad(loss)(layers, tokens), "ranks")
    return jax.tree.map(lambda weights, gradient: weights - 0.01 * gradient, layers, gradients)


def run_fn(fn_args):
    def note(event, seconds, **_):
        if event in PARTS and seconds > 0.05:  # the step's own, and not those of the functions within it
            marking.mark(fn_args, f"attempt {worker.context().attempt}: {PARTS[event]}", seconds)

    jax.monitoring.register_event_duration_secs_listener(note)
    random = np.random.default_rng(0)
    shapes = {"in": (WIDTH, 3 * WIDTH), "out": (WIDTH, WIDTH), "up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
    layers = [
        {name: random.normal(0, 0.02, (1, *shape)).astype("float32") for name, shape in shapes.items()}
        for _ in range(fn_args.custom_config["layers"])
    ]
    tokens = random.normal(size=(1, 4, 32, WIDTH)).astype("float32")
    step = jax.pmap(learn, axis_name="ranks")
    stepping.drive(fn_args, lambda: jax.block_until_ready(step(layers, tokens)))
