"""A tape computes the same results as `vmap`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mjx_catpol.compiler import compile_cpu_program, fold_zeros, vmap_last
from mjx_catpol.compiler.cpu.program import build_tape
from mjx_catpol.numerics.linalg import solve_cholesky

TABLE = np.arange(12.0).reshape(4, 3) - 4
BINARY_OPERATIONS = [
    jnp.add,
    jnp.subtract,
    lambda a, b: a * jnp.tanh(b),
    jnp.minimum,
    lambda a, b: jnp.where(a < b, -b, 2 * a),
]


def apply_arithmetic(x, y):
    clipped = jnp.clip(x, -0.5, 0.5)
    return (
        jnp.where(x > y, x - y, -x * y) / (1 + y**2),
        jnp.arctan2(x, y) + jnp.arcsin(clipped) * jnp.sign(y) + jnp.floor(3 * x),
        jnp.log1p(jnp.abs(x)) ** 1.5 + jax.lax.rsqrt(2 + jnp.cos(y)),
        (x <= y) | ((x != 0) & ~(y >= 0.3)),
        jnp.maximum(x, y).min() + jnp.isfinite(x).all(),
    )


def rearrange_elements(x, y):
    matrix = jnp.stack([x, y, x * y], 1)
    return (
        TABLE.T @ matrix,
        jnp.einsum("ij,ik->ikj", matrix, TABLE)[::-1, 1:],
        matrix.at[np.array([2, 0, 2, 7])].add(y[:, None]).at[1, ::2].set(5),
        jnp.pad(jnp.tile(x, 2), (1, 2), constant_values=3)[np.argsort(-np.arange(11))],
        jnp.split(y, [1]),
    )


def index_dynamically(x, y):
    row = 2 * (x > 0) + (y > 0)
    return jnp.asarray(TABLE)[row] * x[:, None], jnp.zeros(4).at[row].add(y), y[row[::-1]]


def sort_and_loop(x, y):
    return jnp.sort(x), jax.lax.while_loop(lambda v: v.max() < 9, lambda v: v + 1, y)


def sample_normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def count_bundles(function, *shapes):
    jaxpr = jax.make_jaxpr(function)(*(np.zeros(shape, np.float32) for shape in shapes))
    return len(build_tape(jaxpr).target_registers)


@pytest.mark.parametrize(
    "function", [apply_arithmetic, rearrange_elements, index_dynamically, sort_and_loop]
)
def test_cpu_program_matches_vmap(function):
    x, y = sample_normal(0, 4, 19), sample_normal(1, 4, 19)
    if function is not sort_and_loop:  # The only one that uses the fallback.
        assert count_bundles(function, (4,), (4,))
    actual = jax.jit(compile_cpu_program(function))(x, y)
    expected = jax.jit(vmap_last(function))(x, y)
    chex.assert_trees_all_equal_dtypes(actual, expected)
    chex.assert_trees_all_close(actual, expected, rtol=1e-5, atol=1e-5)


@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 2**32 - 1), operation_count=st.integers(1, 40))
def test_register_allocation_preserves_live_values_in_random_programs(seed, operation_count):
    def run_random_program(x):
        rng, values = np.random.default_rng(seed), [x, jnp.array([0, 1, -1, 0.5] * 6)]
        for _ in range(operation_count):
            a, b = (values[i] for i in rng.integers(len(values), size=2))
            operation = BINARY_OPERATIONS[rng.integers(len(BINARY_OPERATIONS))]
            values.append(operation(a, b[rng.permutation(24)]))
        return values[::3] + values[-1:]

    x = sample_normal(seed, 24, 3)
    actual = compile_cpu_program(run_random_program)(x)
    expected = jax.jit(vmap_last(run_random_program))(x)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def test_constant_zeros_and_ones_emit_no_instructions():
    assert count_bundles(fold_zeros()(lambda x: -np.eye(5)[::-1] @ x), (5,)) == 0


def test_clip_propagates_nan():
    clip = compile_cpu_program(lambda x: jnp.clip(x, -1, 1))
    assert np.isnan(clip(np.full(2, np.nan, np.float32))).all()


@pytest.mark.parametrize("size", [1, 2, 9])
def test_compiled_cholesky_matches_numpy(size):
    factor, vector = sample_normal(0, 5, size, size), sample_normal(1, 5, size)
    matrix = factor @ factor.swapaxes(1, 2) + np.eye(size, dtype=np.float32)
    actual = compile_cpu_program(solve_cholesky)(matrix.transpose(1, 2, 0), vector.T)
    expected = np.linalg.solve(matrix, vector[..., None])[..., 0]
    np.testing.assert_allclose(np.transpose(np.asarray(actual)), expected, atol=1e-4)
