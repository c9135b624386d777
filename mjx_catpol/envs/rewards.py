"""The reward functions of the Control Suite, after `dm_control.utils.rewards`."""

from typing import Literal

import jax
import jax.numpy as jnp

__all__ = ["Falloff", "small_control", "tolerance"]

Falloff = Literal["gaussian", "linear", "quadratic", "long_tail"]


def tolerance(
    x: jax.Array | float,
    low: jax.Array | float = 0.0,
    high: jax.Array | float = 0.0,
    margin: jax.Array | float | None = None,
    falloff: Falloff = "gaussian",
    at_margin: float = 0.1,
) -> jax.Array:
    """Returns 1 where `low <= x <= high`, and a value in [0, 1) elsewhere.

    Args:
      x: Values of any shape.
      low: The lower bound of the target interval.
      high: The upper bound of the target interval.
      margin: The distance from the interval at which the result is `at_margin`. With None, the
        result is 0 everywhere outside the interval.
      falloff: How the result decreases with the distance; dm_control's `sigmoid`.
      at_margin: The result at the distance `margin`.

    Raises:
      ValueError: If `falloff` is unknown.
    """
    distance = jnp.maximum(jnp.maximum(low - x, x - high), 0)
    if margin is None:
        return jnp.where(distance > 0, 0.0, 1.0)
    scaled_distance = distance / margin
    match falloff:
        case "gaussian":
            return jnp.exp(jnp.log(at_margin) * scaled_distance**2)
        case "linear":
            return jnp.maximum(1 - (1 - at_margin) * scaled_distance, 0)
        case "quadratic":
            return jnp.maximum(1 - (1 - at_margin) * scaled_distance**2, 0)
        case "long_tail":
            return 1 / (1 + (1 / at_margin - 1) * scaled_distance**2)
    raise ValueError(f"unknown falloff {falloff!r}")


def small_control(action: jax.Array) -> jax.Array:
    """Returns a scalar reward factor: 1 for a zero `action`, 0.8 if every component is 1 or -1."""
    return (4 + tolerance(action, margin=1, falloff="quadratic", at_margin=0).mean()) / 5
