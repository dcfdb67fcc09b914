"""One all-reduce in JAX, for the start-up measure."""

import jax
import numpy as np

import marking


def run_fn(fn_args):
    marking.enter(fn_args)
    total = jax.pmap(lambda one: jax.lax.psum(one, "ranks"), axis_name="ranks")(np.ones(1))
    marking.check_sum(fn_args, total.addressable_data(0).item())
    marking.mark(fn_args, "first all-reduce")
    marking.leave(fn_args)
