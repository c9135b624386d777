"""The distance along a ray to a primitive shape (`mju_rayGeom`)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

# The distances at which a line enters and leaves a convex solid. A miss is (inf, -inf).
type _Interval = tuple[jax.Array, jax.Array]

_MIN_DIVISOR = 1e-20  # A ray that is parallel to a surface then reaches it far away.


def _make_interval(start: jax.Array, stop: jax.Array, is_hit: jax.Array) -> _Interval:
    return jnp.where(is_hit, start, jnp.inf), jnp.where(is_hit, stop, -jnp.inf)


def _intersect_ball(
    radius: jax.Array | float, origin: jax.Array, direction: jax.Array
) -> _Interval:
    """Intersects a ball of any dimension, along a `direction` of any length."""
    squared_speed = jnp.maximum(direction @ direction, _MIN_DIVISOR)
    middle = -(direction @ origin) / squared_speed
    nearest = origin + middle * direction
    squared_reach = (radius**2 - nearest @ nearest) / squared_speed
    reach = jnp.sqrt(jnp.maximum(squared_reach, 0))
    return _make_interval(middle - reach, middle + reach, squared_reach > 0)


def _intersect_box(size: jax.Array, origin: jax.Array, direction: jax.Array) -> _Interval:
    """Intersects a box of any dimension."""
    rate = jnp.where(jnp.abs(direction) < _MIN_DIVISOR, _MIN_DIVISOR, direction)
    middle, reach = -origin / rate, size / jnp.abs(rate)
    start, stop = (middle - reach).max(), (middle + reach).min()
    return _make_interval(start, stop, start <= stop)


def _intersect_cylinder(size: jax.Array, origin: jax.Array, direction: jax.Array) -> _Interval:
    side_start, side_stop = _intersect_ball(size[0], origin[:2], direction[:2])
    cap_start, cap_stop = _intersect_box(size[1:2], origin[2:], direction[2:])
    start, stop = jnp.maximum(side_start, cap_start), jnp.minimum(side_stop, cap_stop)
    return _make_interval(start, stop, start <= stop)


def _intersect_capsule(size: jax.Array, origin: jax.Array, direction: jax.Array) -> _Interval:
    end = size[1] * np.array([0.0, 0.0, 1.0])
    starts, stops = zip(
        _intersect_cylinder(size, origin, direction),
        _intersect_ball(size[0], origin - end, direction),
        _intersect_ball(size[0], origin + end, direction),
        strict=True,
    )
    return jnp.stack(starts).min(), jnp.stack(stops).max()


def _intersect_plane(size: jax.Array, origin: jax.Array, direction: jax.Array) -> _Interval:
    """Intersects the front of the rendered rectangle, in which a size of 0 is unbounded."""
    distance = origin[2] / jnp.maximum(-direction[2], mujoco.mjMINVAL)
    is_inside = (size[:2] <= 0) | (jnp.abs(origin + distance * direction)[:2] <= size[:2])
    return _make_interval(distance, distance, (direction[2] < -mujoco.mjMINVAL) & is_inside.all())


_GEOM = mujoco.mjtGeom
_INTERSECTORS: dict[int, Callable[[jax.Array, jax.Array, jax.Array], _Interval]] = {
    int(_GEOM.mjGEOM_PLANE): _intersect_plane,
    int(_GEOM.mjGEOM_SPHERE): lambda size, *ray: _intersect_ball(size[0], *ray),
    int(_GEOM.mjGEOM_CAPSULE): _intersect_capsule,
    int(_GEOM.mjGEOM_ELLIPSOID): lambda size, *ray: _intersect_ball(1, *(x / size for x in ray)),
    int(_GEOM.mjGEOM_CYLINDER): _intersect_cylinder,
    int(_GEOM.mjGEOM_BOX): _intersect_box,
}
SUPPORTED_GEOM_TYPES = tuple(_INTERSECTORS)


def compute_ray_distance(
    geom_type: int,
    size: jax.Array,
    pos: jax.Array,
    mat: jax.Array,
    origin: jax.Array,
    direction: jax.Array,
) -> jax.Array:
    """Returns the distance [] to the first intersection, which is infinite if there is none.

    Args:
      geom_type: One of `SUPPORTED_GEOM_TYPES`.
      size: [3], the shape's size parameters.
      pos: [3], the shape's position.
      mat: [3, 3], the shape's orientation.
      origin: [3], the start of the ray, which may be inside the shape.
      direction: [3], a unit vector.
    """
    start, stop = _INTERSECTORS[geom_type](size, (origin - pos) @ mat, direction @ mat)
    return jnp.where(start >= 0, start, jnp.where(stop >= 0, stop, jnp.inf))
