"""The geom pairs whose contacts have a closed form, by MuJoCo's conventions."""

import itertools

import jax
import jax.numpy as jnp

from mjx_catpol.numerics.arrays import Array, select_tree
from mjx_catpol.numerics.vectors import Vec3
from mjx_catpol.physics.collision.geometry import (
    X_AXIS,
    ContactGeometry,
    Geom,
    compute_sign,
    is_negligible,
    make_contact,
    make_sphere_contact,
    mask_contact,
    normalize_or,
)

_MAX_PARALLEL_SINE = 1e-4  # of the angle between two capsules that MuJoCo treats as parallel


def _collide_plane_point(plane: Geom, point: Vec3, tangent: Vec3 | None = None) -> ContactGeometry:
    normal = plane.axes.z
    dist = normal.dot(point - plane.pos)
    return make_contact(dist, point - normal * (dist / 2), normal, tangent)


def collide_plane_sphere(plane: Geom, sphere: Geom) -> list[ContactGeometry]:
    """Returns the lowest point (`mjc_PlaneSphere`)."""
    return [_collide_plane_point(plane, sphere.pos - plane.axes.z * sphere.size.x)]


def collide_plane_capsule(plane: Geom, capsule: Geom) -> list[ContactGeometry]:
    """Returns the lowest point of each cap (`mjc_PlaneCapsule`)."""
    normal, axis = plane.axes.z, capsule.axes.z
    bottom = capsule.pos - normal * capsule.size.x
    fallback = select_tree(is_negligible(normal.cross(X_AXIS)), Vec3(0.0, 1.0, 0.0), X_AXIS)
    tangent = select_tree(is_negligible(normal.cross(axis)), fallback, axis)
    return [
        _collide_plane_point(plane, bottom + axis * (sign * capsule.size.y), tangent)
        for sign in (1, -1)
    ]


def collide_plane_ellipsoid(plane: Geom, ellipsoid: Geom) -> list[ContactGeometry]:
    """Returns the lowest point (`mjc_PlaneConvex`)."""
    radii = ellipsoid.size
    support = ellipsoid.axes.to_local(plane.axes.z).scale_by(radii).normalize().scale_by(radii)
    return [_collide_plane_point(plane, ellipsoid.pos - ellipsoid.axes.to_parent(support))]


def collide_plane_cylinder(plane: Geom, cylinder: Geom) -> list[ContactGeometry]:
    """Returns each rim's lowest point, and two more on the lower rim (`mjc_PlaneCylinder`)."""
    normal, axis = plane.axes.z, cylinder.axes.z
    down_axis = axis * jnp.where(normal.dot(axis) > 0, -1.0, 1.0)
    local_normal = cylinder.axes.to_local(normal)
    local_radial = normalize_or(Vec3(-local_normal.x, -local_normal.y, 0.0))
    radial = cylinder.axes.to_parent(local_radial) * cylinder.size.x
    lateral = radial.cross(down_axis) * (3**0.5 / 2)
    bottom = cylinder.pos + down_axis * cylinder.size.y
    top = cylinder.pos - down_axis * cylinder.size.y
    points = (
        bottom + radial,
        top + radial,
        bottom - radial * 0.5 + lateral,
        bottom - radial * 0.5 - lateral,
    )
    return [_collide_plane_point(plane, point) for point in points]


def collide_plane_box(plane: Geom, box: Geom) -> list[ContactGeometry]:
    """Returns the lower of each two opposite corners (`mjc_PlaneBox`)."""
    contacts = []
    for x, y in itertools.product((1, -1), repeat=2):
        corner = box.axes.to_parent(Vec3(x * box.size.x, y * box.size.y, box.size.z))
        lower_corner = corner * jnp.where(corner.dot(plane.axes.z) > 0, -1.0, 1.0)
        contacts.append(_collide_plane_point(plane, box.pos + lower_corner))
    return contacts


def _compute_common_normal(a: Geom, b: Geom) -> Vec3:
    """Returns MuJoCo's contact normal where the centers or axes of two geoms coincide."""
    return normalize_or(a.axes.z.cross(b.axes.z))


def collide_sphere_capsule(sphere: Geom, capsule: Geom) -> list[ContactGeometry]:
    """Returns the nearest points (`mjc_SphereCapsule`, `mjc_SphereSphere`)."""
    axis, half_length, offset = capsule.axes.z, capsule.size.y, capsule.pos - sphere.pos
    separation = offset - axis * jnp.clip(offset.dot(axis), -half_length, half_length)
    normal = normalize_or(separation, _compute_common_normal(sphere, capsule), 1 + half_length)
    gap = separation.norm() - capsule.size.x
    return [make_sphere_contact(sphere.pos, sphere.size.x, gap, normal)]


def collide_sphere_cylinder(sphere: Geom, cylinder: Geom) -> list[ContactGeometry]:
    """Returns the nearest point of the side, a cap or a rim (`mjc_SphereCylinder`)."""
    axis, offset = cylinder.axes.z, cylinder.pos - sphere.pos
    height = offset.dot(axis)
    radial = axis.cross(offset.cross(axis))
    side_normal = normalize_or(radial, _compute_common_normal(sphere, cylinder))
    cap_normal = axis * compute_sign(height)
    side_gap, cap_gap = radial.norm() - cylinder.size.x, jnp.abs(height) - cylinder.size.y
    rim_separation = side_normal * side_gap + cap_normal * cap_gap
    gap, normal = select_tree(
        (side_gap > 0) & (cap_gap > 0),
        (rim_separation.norm(), normalize_or(rim_separation, side_normal)),
        select_tree(cap_gap > side_gap, (cap_gap, cap_normal), (side_gap, side_normal)),
    )
    return [make_sphere_contact(sphere.pos, sphere.size.x, gap, normal)]


def collide_capsules(a: Geom, b: Geom) -> list[ContactGeometry]:
    """Returns the nearest points, or both ends of a parallel overlap (`mjc_CapsuleCapsule`).

    Axes that intersect give the second contact instead of the first. Its normal is perpendicular
    to both, so in a planar model only the first contact's frame stays in the plane.
    """
    u, v, offset = a.axes.z, b.axes.z, b.pos - a.pos
    cosine, offset_u, offset_v = u.dot(v), u.dot(offset), v.dot(offset)
    cross, scale = u.cross(v), 1 + a.size.y + b.size.y

    def find_nearest_points(s: jax.Array) -> tuple[jax.Array, Vec3]:
        """Projects the point `s` of `a` onto `b`, and back if that reaches an end of `b`."""
        t = s * cosine - offset_v
        clipped_t = jnp.clip(t, -b.size.y, b.size.y)
        reprojected_s = jnp.clip(clipped_t * cosine + offset_u, -a.size.y, a.size.y)
        s = jnp.where(jnp.abs(t) > b.size.y, reprojected_s, s)
        return s, offset + v * clipped_t - u * s

    def make_axis_contact(s: jax.Array, distance: Array, direction: Vec3) -> ContactGeometry:
        normal = normalize_or(direction, scale=scale)
        return make_sphere_contact(a.pos + u * s, a.size.x, distance - b.size.x, normal)

    squared_sine = cross.dot(cross)
    is_parallel = squared_sine <= _MAX_PARALLEL_SINE**2
    line_s = cross.dot(offset.cross(v)) / jnp.maximum(squared_sine, _MAX_PARALLEL_SINE**2)
    s, separation = find_nearest_points(
        jnp.where(is_parallel, -a.size.y, jnp.clip(line_s, -a.size.y, a.size.y))
    )
    is_intersecting = ~is_parallel & is_negligible(separation, scale)
    first = make_axis_contact(s, separation.norm(), separation)
    end_s, end_separation = find_nearest_points(jnp.zeros_like(s) + a.size.y)
    second = make_axis_contact(
        *select_tree(is_parallel, (end_s, end_separation.norm(), end_separation), (s, 0.0, cross))
    )
    return [
        mask_contact(first, ~is_intersecting),
        mask_contact(second, is_parallel | is_intersecting),
    ]
