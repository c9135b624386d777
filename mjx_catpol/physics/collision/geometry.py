"""The inputs and results of narrow-phase collision. Arrays are [pairs, B]."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from mjx_catpol.numerics.arrays import Array, select_tree
from mjx_catpol.numerics.vectors import Axes, Vec3

X_AXIS = Vec3(1.0, 0.0, 0.0)
INACTIVE_DIST = 1e3  # meters; the `dist` of a contact point that does not exist in this pose


class Geom(NamedTuple):
    """One side of each geom pair, in world coordinates."""

    pos: Vec3
    axes: Axes
    size: Vec3  # [pairs, 1], `geom_size`. A sphere is a capsule of length zero.


class ContactGeometry(NamedTuple):
    """The geometric fields of `mjContact`."""

    dist: jax.Array  # negative when the geoms overlap
    pos: Vec3  # midway between the two surfaces
    normal: Vec3  # from the first geom to the second
    tangent: Vec3  # the first friction axis, before it is orthogonalized against `normal`


def get_rounding_tolerance() -> float:
    """Returns the length below which a vector of unit scale is zero but for rounding.

    In float64 it is about `mjMINVAL`, with which MuJoCo detects degenerate poses.
    """
    return 8 * float(jnp.finfo(jnp.result_type(float)).eps)


def is_negligible(vector: Vec3, scale: Array = 1.0) -> jax.Array:
    """Returns whether `vector`, computed from values of about `scale`, is only rounding error."""
    return vector.dot(vector) < (get_rounding_tolerance() * scale) ** 2


def normalize_or(vector: Vec3, fallback: Vec3 = X_AXIS, scale: Array = 1.0) -> Vec3:
    """Returns the unit vector along `vector`, or `fallback` if it is negligible at `scale`."""
    unit_vector = vector * jax.lax.rsqrt(vector.dot(vector))
    return select_tree(is_negligible(vector, scale), fallback, unit_vector)


def compute_sign(x: Array) -> jax.Array:
    """Returns -1 where `x` is negative, and 1 elsewhere."""
    return jnp.where(x < 0, -1.0, 1.0)


def make_contact(
    dist: jax.Array, pos: Vec3, normal: Vec3, tangent: Vec3 | None = None
) -> ContactGeometry:
    """Returns a contact, by default with the tangent of `mju_makeFrame`."""
    if tangent is None:
        uses_y_axis = (jnp.abs(normal.y) < 0.5).astype(dist.dtype)
        tangent = Vec3(jnp.zeros_like(dist), uses_y_axis, 1 - uses_y_axis)
    return ContactGeometry(dist=dist, pos=pos, normal=normal, tangent=tangent)


def make_sphere_contact(
    center: Vec3, radius: Array, gap: jax.Array, normal: Vec3
) -> ContactGeometry:
    """Returns the contact of a sphere whose `center` is `gap` from a surface, along `normal`."""
    return make_contact(gap - radius, center + normal * ((gap + radius) / 2), normal)


def mask_contact(contact: ContactGeometry, exists: jax.Array) -> ContactGeometry:
    """Returns `contact`, inactive where `exists` is false."""
    return contact._replace(dist=jnp.where(exists, contact.dist, INACTIVE_DIST))
