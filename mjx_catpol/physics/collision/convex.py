"""A capsule against an ellipsoid or a cylinder: the limit that `mjc_Convex` iterates toward.

Along a unit normal n, a segment with center c, axis u and half-length L is separated from a convex
solid with support function h by  n·c - L |n·u| - h(n).  The signed distance is the maximum of this
gap over n, inside the solid too. Each pair of features has its own stationary normal, so the search
evaluates the gap of each and keeps the largest. All of it is in the solid's frame.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mjx_catpol.numerics.arrays import Array, apply_if, select_tree
from mjx_catpol.numerics.vectors import Axes, Vec3
from mjx_catpol.physics.collision.geometry import (
    INACTIVE_DIST,
    ContactGeometry,
    Geom,
    compute_sign,
    get_rounding_tolerance,
    make_sphere_contact,
    normalize_or,
)

_NEWTON_ITERATIONS = 12
# MuJoCo treats a capsule as lying on a cylinder's cap within these bounds, about 5 degrees.
_MIN_CAP_COSINE = 0.996  # between the contact's normal and the cap's (`mjFACE_TOL`)
_MAX_CAP_SINE = 0.0888  # between the capsule's axis and the cap (`mjEDGE_TOL`)
_CAP_VERTEX_COUNT = 16  # of the polygon to which it then clips the capsule


class _Segment(NamedTuple):
    center: Vec3
    axis: Vec3
    half_length: Array

    def get_point(self, s: Array) -> Vec3:
        return self.center + self.axis * s

    def clip_parameter(self, s: Array) -> jax.Array:
        return jnp.clip(s, -self.half_length, self.half_length)

    def project_point(self, point: Vec3) -> jax.Array:
        return self.clip_parameter(self.axis.dot(point - self.center))


class _Separation(NamedTuple):
    gap: jax.Array  # between the segment and the solid, along `normal`
    normal: Vec3  # the solid's outward normal
    s: jax.Array  # the segment's deepest point, as a distance from its center


def collide_capsule_ellipsoid(capsule: Geom, ellipsoid: Geom) -> list[ContactGeometry]:
    """Returns the deepest point. The capsule may be a sphere."""
    bounding_radius = functools.reduce(jnp.maximum, ellipsoid.size)
    return _collide_capsule(capsule, ellipsoid, bounding_radius, _separate_from_ellipsoid, 1)


def collide_capsule_cylinder(capsule: Geom, cylinder: Geom) -> list[ContactGeometry]:
    """Returns the deepest point, or both ends of the part of the capsule that lies on a cap."""

    def find_separations(segment: _Segment, size: Vec3) -> list[_Separation]:
        deepest = _separate_from_cylinder(segment, size)
        return _clip_to_cap(segment, size, deepest, capsule_radius=capsule.size.x)

    bounding_radius = jnp.sqrt(cylinder.size.x**2 + cylinder.size.y**2)
    return _collide_capsule(capsule, cylinder, bounding_radius, find_separations, 2)


def _collide_capsule(
    capsule: Geom,
    solid: Geom,
    bounding_radius: Array,
    find_separations: Callable[[_Segment, Vec3], list[_Separation]],
    point_count: int,
) -> list[ContactGeometry]:
    to_local, radius = solid.axes.to_local, capsule.size.x
    segment = _Segment(to_local(capsule.pos - solid.pos), to_local(capsule.axes.z), capsule.size.y)
    # The search is expensive, so it runs only if some capsule overlaps a bounding sphere.
    center_distance = segment.get_point(segment.project_point(Vec3(0.0, 0.0, 0.0))).norm()
    zeros = jnp.zeros_like(center_distance)
    separations = apply_if(
        jnp.any(center_distance - radius < bounding_radius),
        lambda _: find_separations(segment, solid.size),
        [_Separation(zeros + INACTIVE_DIST, Vec3(zeros, zeros, zeros + 1), zeros)] * point_count,
    )
    return [
        make_sphere_contact(
            capsule.pos + capsule.axes.z * s, radius, gap, -solid.axes.to_parent(normal)
        )
        for gap, normal, s in separations
    ]


def _select_widest_gap(
    segment: _Segment,
    compute_support: Callable[[Vec3], jax.Array],
    candidates: Sequence[tuple[Vec3, jax.Array]],
) -> _Separation:
    """Returns the (normal, s) with the largest gap, and the earliest of those that tie."""

    def select_wider(best: _Separation, other: _Separation) -> _Separation:
        return select_tree(other.gap > best.gap + get_rounding_tolerance() / 8, other, best)

    def compute_gap(normal: Vec3) -> jax.Array:
        reach = segment.half_length * jnp.abs(normal.dot(segment.axis))
        return normal.dot(segment.center) - reach - compute_support(normal)

    separations = [_Separation(compute_gap(normal), normal, s) for normal, s in candidates]
    return functools.reduce(select_wider, separations)


def _find_deeper_end(segment: _Segment, normal: Vec3) -> jax.Array:
    return -segment.half_length * compute_sign(normal.dot(segment.axis))


def _project_onto_ellipsoid(
    point: Sequence[jax.Array], radii: Sequence[Array], side: Array
) -> list[jax.Array]:
    """Returns q such that `radii` * q is a point of an ellipse or ellipsoid nearest to `point`.

    The stationary points are qᵢ = rᵢ pᵢ / (rᵢ² + m) with |q| = 1. Newton's method on 1 / |q| finds
    the Lagrange multiplier m, moving away from the pole at -min(r)².

    Args:
      point: Two or three coordinates.
      radii: The semi-axes.
      side: 1 for the nearest point. -1 for the other local minimum of the distance, which is across
        the shortest axis; where there is none, q is arbitrary.
    """
    tolerance, min_radius = get_rounding_tolerance(), functools.reduce(jnp.minimum, radii)
    poles = [(r - min_radius) * (r + min_radius) for r in radii]
    # A coordinate of exactly zero would put the multiplier on its pole.
    weights = [
        r * compute_sign(p) * jnp.maximum(jnp.abs(p), tolerance * r.max())
        for p, r in zip(point, radii, strict=True)
    ]
    terms = list(zip(weights, poles, strict=True))

    def refine_shift(_: int, shift: jax.Array) -> jax.Array:
        """`shift` is m + min(r)², which keeps its precision near the pole."""
        squares = [(weight / (pole + shift)) ** 2 for weight, pole in terms]
        slope = sum(square / (pole + shift) for square, pole in zip(squares, poles, strict=True))
        squared_norm = sum(squares)
        step = (jnp.sqrt(squared_norm) - 1) * squared_norm / slope
        return jnp.where(slope * side > 0, shift + step, shift)

    # Both bounds have |q| >= 1, from where the iteration is monotonic.
    near_bounds = [jnp.abs(weight) - pole for weight, pole in terms]
    far_bounds = [jnp.where(pole > 0, 0, -jnp.abs(weight)) for weight, pole in terms]
    initial = jnp.where(
        side > 0,
        functools.reduce(jnp.maximum, near_bounds),
        functools.reduce(jnp.minimum, far_bounds),
    )
    shift = jax.lax.fori_loop(0, _NEWTON_ITERATIONS, refine_shift, initial)
    return [weight / (pole + shift) for weight, pole in terms]


def _separate_from_ellipsoid(segment: _Segment, radii: Vec3) -> list[_Separation]:
    # The capsule's side: seen along its axis, it is a point and the ellipsoid is an ellipse.
    basis = Axes.from_z_axis(segment.axis)
    x, y = basis.x.scale_by(radii), basis.y.scale_by(radii)
    angle = jnp.arctan2(2 * x.dot(y), x.dot(x) - y.dot(y)) / 2
    major = basis.x * jnp.cos(angle) + basis.y * jnp.sin(angle)
    minor = segment.axis.cross(major)
    major_radius, minor_radius = major.scale_by(radii).norm(), minor.scale_by(radii).norm()
    q_major, q_minor = _project_onto_ellipsoid(
        [major.dot(segment.center), minor.dot(segment.center)], [major_radius, minor_radius], side=1
    )
    normal = (major * (q_major / major_radius) + minor * (q_minor / minor_radius)).normalize()
    surface_point = normal.scale_by(radii).normalize().scale_by(radii)
    candidates = [(normal, segment.project_point(surface_point))]

    # Each end, with each local minimum of its distance to the surface, along a new first axis.
    end_sign, side = np.array([[1.0, -1.0, 1.0, -1.0], [1.0, 1.0, -1.0, -1.0]])[..., None, None]
    ends = segment.get_point(end_sign * segment.half_length)
    q = _project_onto_ellipsoid([*ends], [*radii], side)
    normals = Vec3(*(q_i / r for q_i, r in zip(q, radii, strict=True))).normalize()
    for components in zip(*normals, strict=True):
        candidates.append((Vec3(*components), _find_deeper_end(segment, Vec3(*components))))
    return [_select_widest_gap(segment, lambda n: n.scale_by(radii).norm(), candidates)]


def _separate_from_cylinder(segment: _Segment, size: Vec3) -> _Separation:
    radius, half_height, tolerance = size.x, size.y, get_rounding_tolerance()
    center, axis, half_length = segment
    zeros = jnp.zeros_like(center.x)

    def drop_height(vector: Vec3) -> Vec3:
        return Vec3(vector.x, vector.y, zeros)

    sine = jnp.maximum(drop_height(axis).norm(), tolerance)  # of the angle between the two axes
    heading = normalize_or(drop_height(axis))
    across = Vec3(-heading.y, heading.x, zeros)
    nearest_s = -center.dot(heading) / sine  # to the cylinder's axis

    # A cap, under the deepest point of the segment that is above it.
    cap_normal = Vec3(zeros, zeros, compute_sign(center.z))
    half_chord = jnp.sqrt(jnp.maximum(radius**2 - center.dot(across) ** 2, 0)) / sine
    s = jnp.clip(
        _find_deeper_end(segment, cap_normal), nearest_s - half_chord, nearest_s + half_chord
    )
    candidates = [(cap_normal, segment.clip_parameter(s))]

    # The side. Parallel axes touch along a line, on which this is the point that GJK stops at.
    s = segment.clip_parameter(nearest_s)
    side_normal = normalize_or(drop_height(segment.get_point(s)), across)
    height = segment.get_point(s).z
    s += (jnp.clip(height, -half_height, half_height) - height) * axis.z
    parallel_s = -center.z * axis.z * half_length / (half_length + half_height)
    s = jnp.where(sine > tolerance, s, parallel_s)
    candidates.append((side_normal, segment.clip_parameter(s)))

    # A rim against the capsule's side. Seen along the capsule's axis, the rim is an ellipse.
    minor = Vec3(-axis.z * heading.x, -axis.z * heading.y, sine)
    rim_sign, minor_radius = compute_sign(center.dot(minor)), jnp.abs(axis.z) + tolerance
    elevation = jnp.abs(center.dot(minor)) - half_height * sine
    q_across, q_minor = _project_onto_ellipsoid(
        [center.dot(across), elevation],
        [radius + zeros, radius * minor_radius],
        side=compute_sign(elevation),
    )
    rim_normal = (across * q_across + minor * (rim_sign * q_minor / minor_radius)).normalize()
    radial = (across * q_across - heading * (q_minor * rim_sign * compute_sign(axis.z))).normalize()
    rim_point = radial * radius + Vec3(0.0, 0.0, rim_sign * half_height)
    candidates.append((rim_normal, segment.project_point(rim_point)))

    # A rim against each end.
    for end in (segment.get_point(half_length), segment.get_point(-half_length)):
        rim_center = Vec3(0.0, 0.0, compute_sign(end.z) * half_height)
        normal = normalize_or(end - rim_center - normalize_or(drop_height(end)) * radius)
        candidates.append((normal, _find_deeper_end(segment, normal)))

    def compute_support(normal: Vec3) -> jax.Array:
        return radius * drop_height(normal).norm() + half_height * jnp.abs(normal.z)

    return _select_widest_gap(segment, compute_support, candidates)


def _clip_to_cap(
    segment: _Segment, size: Vec3, deepest: _Separation, capsule_radius: Array
) -> list[_Separation]:
    """Returns two points for a capsule that lies on a cap, and else one (`mjc_multicontact`)."""
    center, axis, half_length = segment
    zeros = jnp.zeros_like(center.x)
    start, stop = zeros - half_length, zeros + half_length
    half_angle = np.pi / _CAP_VERTEX_COUNT
    apothem = size.x * np.cos(half_angle)
    for angle in half_angle * np.arange(1, _CAP_VERTEX_COUNT, 2):  # each two opposite edges
        edge_normal = Vec3(np.cos(angle), np.sin(angle), 0.0)
        rate = edge_normal.dot(axis)
        inverse_rate = compute_sign(rate) / jnp.maximum(jnp.abs(rate), get_rounding_tolerance())
        middle, reach = -edge_normal.dot(center) * inverse_rate, apothem * jnp.abs(inverse_rate)
        start, stop = jnp.maximum(start, middle - reach), jnp.minimum(stop, middle + reach)

    normal = Vec3(zeros, zeros, compute_sign(deepest.normal.z))
    lower, upper = (
        _Separation(normal.dot(segment.get_point(s)) - size.y, normal, s)
        for s in select_tree(normal.dot(axis) < 0, (stop, start), (start, stop))
    )
    is_on_cap = (
        (jnp.abs(deepest.normal.z) > _MIN_CAP_COSINE)
        & (jnp.abs(axis.z) < _MAX_CAP_SINE)
        & (start <= stop)
        & (jnp.maximum(deepest.gap, lower.gap) < capsule_radius)
    )
    return [
        select_tree(is_on_cap, lower, deepest),
        upper._replace(gap=jnp.where(is_on_cap, upper.gap, INACTIVE_DIST)),
    ]
