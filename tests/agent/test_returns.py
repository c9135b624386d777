"""Tests lambda returns against their definitions."""

import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from mjx_catpol.agent import returns

compute_lambda_returns = jax.jit(returns.compute_lambda_returns)


def test_lambda_returns_match_worked_example():
    reward, value = np.array([1.0, 2, 3, 99]), np.array([99.0, 20, 30, 40])
    # R2 = 3 + 40/2;  R1 = 2 + (30/4 + 3/4 * 23)/2;  R0 = 1 + (20/4 + 3/4 * 14.375)/2
    actual = compute_lambda_returns(reward, value, discount=0.5, lambda_=0.75)
    np.testing.assert_allclose(actual, [8.890625, 14.375, 23])


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(st.integers(2, 17), st.floats(0, 1), st.floats(0, 1))
def test_lambda_returns_equal_weighted_mean_of_n_step_returns(horizon, discount, lambda_):
    reward, value = np.random.default_rng(horizon).normal(size=(2, horizon, 3))

    def compute_n_step_return(t, n):
        return sum(discount**k * reward[t + k] for k in range(n)) + discount**n * value[t + n]

    def compute_weighted_mean(t):
        max_n = horizon - 1 - t
        weights = [(1 - lambda_) * lambda_ ** (n - 1) for n in range(1, max_n)]
        weights.append(lambda_ ** (max_n - 1))
        return sum(weight * compute_n_step_return(t, n) for n, weight in enumerate(weights, 1))

    expected = [compute_weighted_mean(t) for t in range(horizon - 1)]
    actual = compute_lambda_returns(reward, value, discount, lambda_)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
