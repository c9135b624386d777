"""The gradient and Hessian of MuJoCo's convex contact costs (`mj_constraintUpdate`).

A cone takes `jar`, which is J qacc - aref along the normal and the two tangents, the inverse
regularizer `efc_D` and the friction coefficient `mu`. It returns the contact force and the Hessian
of the cost, which is minus the derivative of the force by `jar`.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import mujoco

from mjx_catpol.numerics.arrays import select_tree
from mjx_catpol.numerics.vectors import Vec3

type Hessian = tuple[Vec3, Vec3, Vec3]  # The rows of a symmetric matrix.
type Cone = Callable[[Vec3, jax.Array, jax.Array], tuple[Vec3, Hessian]]


def get_cone(option: mujoco.MjOption) -> Cone:
    """Returns the friction cone that `option.cone` selects."""
    is_elliptic = option.cone == mujoco.mjtCone.mjCONE_ELLIPTIC
    return _evaluate_elliptic_cone if is_elliptic else _evaluate_pyramidal_cone


def _evaluate_pyramidal_cone(jar: Vec3, efc_D: jax.Array, _mu: jax.Array) -> tuple[Vec3, Hessian]:
    """Sums four unilateral constraints: the normal plus or minus each tangent, which has `mu`."""
    normal, u, v = jar
    edges = (normal + u, normal - u, normal + v, normal - v)
    d0, d1, d2, d3 = (jnp.where(edge < 0, efc_D, 0) for edge in edges)
    f0, f1, f2, f3 = (-efc_D * jnp.minimum(edge, 0) for edge in edges)
    return Vec3(f0 + f1 + f2 + f3, f0 - f1, f2 - f3), (
        Vec3(d0 + d1 + d2 + d3, d0 - d1, d2 - d3),
        Vec3(d0 - d1, d0 + d1, jnp.zeros_like(d0)),
        Vec3(d2 - d3, jnp.zeros_like(d0), d2 + d3),
    )


def _evaluate_elliptic_cone(jar: Vec3, efc_D: jax.Array, mu: jax.Array) -> tuple[Vec3, Hessian]:
    """Has no cost in the top zone, and a quadratic one in the bottom (sticking) zone.

    In the middle (sliding) zone, the cost is quadratic in the distance to the cone.
    """
    normal, u, v = jar
    tangent_norm = jnp.maximum(jnp.sqrt(u * u + v * v), 1e-12)
    distance = normal - mu * tangent_norm
    is_sticking = (mu * normal + tangent_norm <= 1e-12) & (normal < 0)
    sticking_D = jnp.where(is_sticking, efc_D, 0)
    sliding_D = jnp.where(~is_sticking & (distance < 0), efc_D / (1 + mu * mu), 0)
    gradient = Vec3(1.0, -mu * u / tangent_norm, -mu * v / tangent_norm)  # of `distance`
    azimuth = Vec3(0.0, -v / tangent_norm, u / tangent_norm)
    curvature = -sliding_D * distance * mu / tangent_norm
    diagonal = Vec3(sticking_D, 0.0, 0.0), Vec3(0.0, sticking_D, 0.0), Vec3(0.0, 0.0, sticking_D)
    x, y, z = (
        row + gradient * (sliding_D * gradient_i) + azimuth * (curvature * azimuth_i)
        for row, gradient_i, azimuth_i in zip(diagonal, gradient, azimuth, strict=True)
    )
    return select_tree(is_sticking, jar * -efc_D, gradient * (-sliding_D * distance)), (x, y, z)
