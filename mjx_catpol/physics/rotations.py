"""The coordinates of ball and free joints, as rotation vectors."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

_IDENTITY = np.array([1.0, 0.0, 0.0, 0.0])


def compute_axis_angle(
    quaternion: jax.Array, reference: np.ndarray = _IDENTITY
) -> tuple[jax.Array, jax.Array]:
    """Returns the rotation from `reference` [4] to `quaternion` [4] (`mju_subQuat`).

    Returns:
      The unit axis [3] in the frame of `reference`, which is x for the identity, and the angle []
      in [0, pi].
    """
    w, x, y, z = reference
    conjugate_product = np.array([[w, x, y, z], [-x, w, z, -y], [-y, -z, w, x], [-z, y, -x, w]])
    difference = jnp.dot(conjugate_product, quaternion)
    cosine, vector = difference[0], difference[1:]
    sine = jnp.linalg.norm(vector)
    axis = vector * jnp.where(cosine < 0, -1, 1) / jnp.maximum(sine, mujoco.mjMINVAL)
    axis = jnp.where(sine < mujoco.mjMINVAL, np.array([1.0, 0.0, 0.0]), axis)
    return axis, 2 * jnp.arctan2(sine, jnp.abs(cosine))
