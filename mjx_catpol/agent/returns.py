"""Lambda returns."""

import chex
import jax.numpy as jnp
import numpy as np
from jax import Array


def compute_lambda_returns(reward: Array, value: Array, discount: float, lambda_: float) -> Array:
    """Returns R[t] = reward[t] + discount * ((1 - lambda_) * value[t + 1] + lambda_ * R[t + 1]).

    The last state only bootstraps: R[H - 1] = value[H - 1]. Time limits are truncations, so no
    state is terminal.

    Args:
      reward: [H, ...], where `reward[t]` is received on reaching state t.
      value: [H, ...], where `value[t]` includes `reward[t]`, as in Dreamer v1.
      discount: The discount factor per step.
      lambda_: 0 gives one-step returns, and 1 gives Monte Carlo returns.

    Returns:
      [H - 1, ...], the returns of all states but the last.
    """
    chex.assert_equal_shape([reward, value])
    # Unrolled, the recurrence is one product with a triangular matrix of powers.
    steps = np.arange(len(reward))
    distance = steps - steps[:-1, None]  # [H - 1, H]
    weights = (discount * lambda_) ** np.abs(distance).astype(np.float32) * (distance >= 0)
    terms = jnp.concatenate([reward[:-1] + discount * (1 - lambda_) * value[1:], value[-1:]])
    return jnp.tensordot(weights, terms, 1, precision="highest")
