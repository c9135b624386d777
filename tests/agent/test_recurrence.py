"""Tests that the unrolled recurrence has the results and gradients of a plain scan."""

import chex
import jax
import jax.numpy as jnp
import numpy as np

from mjx_catpol.agent.recurrence import scan_recurrent_cell


def apply_cell(params, state, inputs):
    vector, first = inputs
    hidden = jnp.tanh(jnp.where(first[:, None], 0, state) @ params["state"] + vector)
    output = hidden @ params["output"]
    return hidden * jnp.sin(output), output  # The next state also depends on the output.


def test_unrolled_gradients_equal_those_of_scan():
    rng = np.random.default_rng(0)
    params = {name: rng.normal(size=(3, 3)).astype(np.float32) for name in ("state", "output")}
    vectors, weights = rng.normal(size=(2, 5, 4, 3)).astype(np.float32)
    first = rng.random((5, 4)) < 0.2

    def compute_loss(params, state, vectors, unroll):
        states, outputs = scan_recurrent_cell(
            apply_cell, params, state, (vectors, first), unroll=unroll
        )
        return (weights * states).sum() + jnp.square(outputs).sum()

    differentiate = jax.jit(jax.value_and_grad(compute_loss, (0, 1, 2)), static_argnums=3)
    actual, expected = (differentiate(params, weights[0], vectors, x) for x in (True, False))
    assert all(np.abs(leaf).max() > 0.1 for leaf in jax.tree.leaves(expected))
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-5)
