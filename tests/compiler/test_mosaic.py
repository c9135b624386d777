"""Hopper's back end. Only a GPU can execute its kernels."""

import jax
import numpy as np

import mjx_catpol
from mjx_catpol.backend import make_accelerator_backend
from mjx_catpol.compiler import compile_kernel


def test_step_lowers_to_mosaic_on_hopper():
    env = mjx_catpol.load("cartpole_swingup", "state", backend=make_accelerator_backend((9, 0)))
    state = jax.eval_shape(jax.vmap(env.init_state), np.zeros((8, 2), np.uint32))
    traced = jax.jit(jax.vmap(env.advance_state)).trace(state, np.zeros((8, 1), np.float32))
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_branch_lowers_to_mosaic():
    def apply_branch(x):
        return jax.lax.cond(x > 0, jax.numpy.sin, abs, x)

    kernel = compile_kernel(apply_branch, name="test", target="cuda", prefers_mosaic=True)
    traced = jax.jit(jax.vmap(kernel)).trace(np.zeros(8, np.float32))
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
