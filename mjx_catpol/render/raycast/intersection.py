"""Ray intersection with planes, capsules and scaled unit shapes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mjx_catpol.numerics import arrays as xp
from mjx_catpol.numerics.arrays import Array
from mjx_catpol.numerics.vectors import Axes, Pose, Vec3
from mjx_catpol.render.raycast.viewport import Rays
from mjx_catpol.render.scene.primitives import Capsule, Shape, ShapeType

MISS_DEPTH = np.float32(1e9)  # The depth of a ray that hits nothing.
# MuJoCo tessellates the unit sphere as an inscribed mesh, whose silhouette has this mean radius.
_TESSELLATED_RADIUS = 0.995
_MIN_VIEW_COSINE = 0.15  # Between a view ray and the normal of a typical silhouette triangle.

_Interval = tuple[Array, Array]  # The ray parameters of entry and exit.


class PlaneHit(NamedTuple):
    """The ray parameter and the plane's local coordinates at an intersection."""

    depth: Array
    x: Array
    y: Array


@dataclass(frozen=True)
class SmoothNormal:
    """The normal of a curved surface, as coefficients of the three vectors in `basis`.

    Attributes:
      at_sample: The exact normal at the sample.
      at_pixel: Its linear extrapolation to the pixel's center, as in a rasterizer's interpolation.
      basis: The shape's `inverse_axes`.
    """

    at_sample: Vec3
    at_pixel: Vec3
    basis: Axes


class SurfaceHit(NamedTuple):
    """The intersection of each sample's ray with a solid. Leaves are [S, P, C]."""

    depth: Array  # About `MISS_DEPTH` for a miss.
    pixel_depth: Array  # Of the hit's tangent plane, at the pixel's center.
    normal: SmoothNormal


def intersect_plane(pose: Pose, direction: Vec3) -> PlaneHit:
    """Intersects a ray from the origin with the infinite local plane z = 0 of `pose`."""
    origin, direction = pose.axes.to_local(-pose.origin), pose.axes.to_local(direction)
    depth = -origin.z / (direction.z + 1e-20)
    return PlaneHit(depth, origin.x + direction.x * depth, origin.y + direction.y * depth)


def hits_capsule(capsule: Capsule, origin: Vec3, direction: Vec3) -> Array:
    """Returns whether a ray with a unit `direction` hits `capsule` from outside."""
    depth, squared_distance = _compute_closest_approach(capsule, origin, direction)
    radius = xp.where(capsule.half_length > 0, capsule.radius, capsule.radius * _TESSELLATED_RADIUS)
    return (squared_distance < radius**2) & (depth > 0)


def may_hit_capsule(capsule: Capsule, origin: Vec3, direction: Vec3, margin: Array) -> Array:
    """Returns whether a ray may pass within `margin` of `capsule`, with no false negatives."""
    radius = capsule.radius + margin
    center_depth = direction.dot(capsule.center - origin)
    max_depth = center_depth + capsule.half_length * abs(direction.dot(capsule.axis))
    _, squared_distance = _compute_closest_approach(capsule, origin, direction)
    return (squared_distance < radius * radius) & (max_depth > -radius)


def hits_shape(shape: Shape, origin: Vec3, direction: Vec3) -> Array:
    """Returns whether a ray hits `shape` from outside."""
    to_local = shape.inverse_axes.to_local
    depth = _intersect_unit_shape(shape, to_local(origin - shape.center), to_local(direction))
    return (depth > 0) & (depth < MISS_DEPTH)


def intersect_shape(shape: Shape, rays: Rays) -> SurfaceHit:
    """Intersects the primary rays of each tile with that tile's entry of `shape` [C].

    OpenGL shades a sample at its pixel's center, by extrapolating the triangle that covers the
    sample. The tangent plane approximates that triangle.
    """
    to_local = shape.inverse_axes.to_local
    # Rays start at the solid's depth: from a distant eye, float32 cannot resolve a thin solid.
    start_depth, center = xp.apply_fusion_barrier((-shape.center.z, to_local(shape.center)))
    metric = xp.apply_fusion_barrier([axis.dot(axis) for axis in shape.inverse_axes])
    sample_ray, pixel_ray = to_local(rays.sample), xp.apply_fusion_barrier(to_local(rays.pixel))
    distance = _intersect_unit_shape(shape, sample_ray * start_depth - center, sample_ray)
    depth = xp.apply_fusion_barrier(start_depth + distance)
    point = sample_ray * depth - center

    def dot_normals(a: Vec3, b: Vec3) -> Array:
        """Returns the camera-space dot product of two normals of the unit shape."""
        return a.x * b.x * metric[0] + a.y * b.y * metric[1] + a.z * b.z * metric[2]

    gradient = _compute_gradient(shape, point, point)
    scale = xp.apply_fusion_barrier(xp.rsqrt(dot_normals(gradient, gradient) + 1e-30))
    normal = xp.apply_fusion_barrier(gradient * scale)
    slope = xp.minimum(normal.dot(pixel_ray), -_MIN_VIEW_COSINE)
    pixel_depth = xp.apply_fusion_barrier(
        depth + depth * normal.dot(sample_ray - pixel_ray) / slope
    )
    pixel_normal = _compute_gradient(shape, point, pixel_ray * pixel_depth - center) * scale
    pixel_normal -= normal * (dot_normals(normal, pixel_normal) - 1)
    return SurfaceHit(depth, pixel_depth, SmoothNormal(normal, pixel_normal, shape.inverse_axes))


def compute_support(shape: Shape, direction: Vec3) -> Array:
    """Returns the support function: the maximum of `(point - center).dot(direction)` on `shape`."""
    scaled = Vec3(*(abs(axis.dot(direction)) / axis.dot(axis) for axis in shape.inverse_axes))
    x, y, z = scaled
    return _select_by_type(
        shape,
        capsule=lambda: scaled.norm() + shape.half_length * z,
        cylinder=lambda: xp.sqrt(x * x + y * y) + z,
        box=lambda: x + y + z,
    )


def _select_by_type[T](
    shape: Shape, *, capsule: Callable[[], T], cylinder: Callable[[], T], box: Callable[[], T]
) -> T:
    """Evaluates the branches in `shape.possible_types`, and selects by `shape.shape_type`."""
    branches = {ShapeType.CAPSULE: capsule, ShapeType.CYLINDER: cylinder, ShapeType.BOX: box}
    first_type, *other_types = shape.possible_types
    result = branches[first_type]()
    for shape_type in other_types:
        result = xp.select_tree(shape.shape_type == int(shape_type), branches[shape_type](), result)
    return result


def _compute_closest_approach(
    capsule: Capsule, origin: Vec3, direction: Vec3
) -> tuple[Array, Array]:
    """Returns the ray parameter closest to the capsule's segment, and the squared distance."""
    offset = capsule.center - origin
    cosine = direction.dot(capsule.axis)
    ray_offset, axis_offset = direction.dot(offset), offset.dot(capsule.axis)
    height = (cosine * ray_offset - axis_offset) / (1.000001 - cosine**2)
    height = xp.clip(height, -capsule.half_length, capsule.half_length)
    depth = ray_offset + height * cosine
    return depth, offset.dot(offset) + height * (2 * axis_offset + height) - depth**2


def _compute_gradient(shape: Shape, hit_point: Vec3, point: Vec3) -> Vec3:
    """Returns the unit shape's outward normal at `hit_point`, extrapolated linearly to `point`."""
    x, y, z = map(abs, hit_point)

    def compute_capsule_gradient() -> Vec3:
        height = xp.clip(hit_point.z, -shape.half_length, shape.half_length)
        return Vec3(point.x, point.y, xp.where(z > shape.half_length, point.z - height, 0.0))

    def compute_cylinder_gradient() -> Vec3:
        is_on_cap = z * z > x * x + y * y
        return xp.select_tree(is_on_cap, Vec3(0.0, 0.0, hit_point.z), Vec3(point.x, point.y, 0.0))

    def compute_box_gradient() -> Vec3:
        max_coordinate = xp.maximum(xp.maximum(x, y), z)
        return Vec3(*(xp.where(abs(c) >= max_coordinate, c, 0.0) for c in hit_point))

    return _select_by_type(
        shape,
        capsule=compute_capsule_gradient,
        cylinder=compute_cylinder_gradient,
        box=compute_box_gradient,
    )


def _intersect_unit_shape(shape: Shape, origin: Vec3, direction: Vec3) -> Array:
    """Returns the entry parameter of a ray in the unit shape's coordinates, or `MISS_DEPTH`."""
    return _select_by_type(
        shape,
        capsule=lambda: _intersect_unit_capsule(origin, direction, shape.half_length),
        cylinder=lambda: _find_common_entry(
            _intersect_infinite_cylinder(origin, direction), _intersect_slab(origin.z, direction.z)
        ),
        box=lambda: _find_common_entry(*map(_intersect_slab, origin, direction)),
    )


def _intersect_unit_capsule(origin: Vec3, direction: Vec3, half_length: Array) -> Array:
    # The ray enters the sphere of the segment that is closest to its entry into the cylinder.
    cylinder_entry, _ = _intersect_infinite_cylinder(origin, direction)
    height = xp.clip(origin.z + direction.z * cylinder_entry, -half_length, half_length)
    origin = Vec3(origin.x, origin.y, origin.z - height)
    radius = xp.where(abs(height) < half_length, np.float32(1), _TESSELLATED_RADIUS)
    t_entry, _, is_real = _solve_quadratic(
        direction.dot(direction), origin.dot(direction), origin.dot(origin) - radius * radius
    )
    return xp.where(is_real, t_entry, MISS_DEPTH)


def _intersect_infinite_cylinder(origin: Vec3, direction: Vec3) -> _Interval:
    """Intersects a ray with x^2 + y^2 <= 1."""
    x, y = origin.x, origin.y
    dx, dy = direction.x + 1e-5, direction.y  # The offset handles rays parallel to the axis.
    t_entry, t_exit, is_real = _solve_quadratic(
        dx * dx + dy * dy, x * dx + y * dy, x * x + y * y - 1
    )
    return xp.where(is_real, t_entry, MISS_DEPTH), t_exit


def _intersect_slab(origin: Array, direction: Array) -> _Interval:
    """Intersects one coordinate of a ray with [-1, 1]."""
    inverse = 1 / (direction + 1e-20)
    return -origin * inverse - abs(inverse), -origin * inverse + abs(inverse)


def _find_common_entry(*intervals: _Interval) -> Array:
    """Returns the start of the intersection of `intervals`, or `MISS_DEPTH` if it is empty."""
    t_entry, t_exit = intervals[0]
    for start, stop in intervals[1:]:
        t_entry, t_exit = xp.maximum(t_entry, start), xp.minimum(t_exit, stop)
    return xp.where(t_entry <= t_exit, t_entry, MISS_DEPTH)


def _solve_quadratic(a: Array, b: Array, c: Array) -> tuple[Array, Array, Array]:
    """Returns the lower and upper roots of a t^2 + 2 b t + c, and whether they are real."""
    discriminant = b * b - a * c
    root, inverse = xp.sqrt(xp.maximum(discriminant, 0.0)), 1 / (a + 1e-12)
    return (-b - root) * inverse, (root - b) * inverse, discriminant >= 0
