"""Hard shadows from shadow rays, restricted to the frustum of MuJoCo's shadow map."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import register_dataclass

from mjx_catpol.numerics import arrays as xp
from mjx_catpol.numerics.arrays import Array
from mjx_catpol.numerics.vectors import Pose, Vec3
from mjx_catpol.render.raycast.intersection import hits_capsule, hits_shape, intersect_plane
from mjx_catpol.render.scene.elements import GeomType
from mjx_catpol.render.scene.primitives import Capsule, Light, Shape, Solids, Uniforms
from mjx_catpol.render.scene.view import SceneModel

# How far behind a plane a point must be to count as behind it, in meters. It exceeds rounding.
_PLANE_TOLERANCE = 1e-4


class PlaneCaster(NamedTuple):
    """A plane that may shadow solids."""

    pose: Pose  # [C], in camera space.
    half_size: tuple[float, ...]


@register_dataclass
@dataclass(frozen=True)
class ShadowCasters:
    """The solids without their reflections, grouped by occlusion test. Leaves are [K, B or C]."""

    capsules: Capsule  # Spheres and capsules, which have a cheaper test.
    shapes: Shape  # All other solids.


def gather_shadow_casters(scene: SceneModel, solids: Solids) -> ShadowCasters:
    """Returns the rows of `solids` that cast shadows."""
    capsule_rows, shape_rows = _partition_rows(scene)
    return xp.apply_fusion_barrier(
        ShadowCasters(
            capsules=xp.take_rows(solids.bounds, capsule_rows),
            shapes=xp.take_rows(solids.shape, shape_rows),
        )
    )


def find_casting_planes(scene: SceneModel, uniforms: Uniforms, solids: Solids) -> list[int]:
    """Returns the planes that a light or a solid's center is behind, in one frame of NumPy arrays.

    The others, such as a floor, cannot shadow a solid, and testing them would slow every frame.
    """
    centers = xp.take_rows(solids.bounds, np.arange(scene.solid_count, dtype=np.int32)).center
    indices = []
    for index, pose in enumerate(uniforms.plane_poses):
        offsets = [light.get_direction_from(pose.origin) for light in uniforms.shadow_lights]
        offsets.append(centers - pose.origin)
        if any(np.any(offset.dot(pose.axes.z) < -_PLANE_TOLERANCE) for offset in offsets):
            indices.append(index)
    return indices


def cast_shadow_rays(
    scene: SceneModel,
    casters: ShadowCasters,
    light: Light,
    point: Vec3,
    receiver_row: Array,
    plane_casters: Sequence[PlaneCaster] = (),
) -> Array:
    """Tests surface points for occlusion from a light.

    Args:
      scene: The scene's constants.
      casters: [K, C] the casters in each tile's frame.
      light: [C] a light that casts shadows.
      point: [P, C] positions in camera space.
      receiver_row: [C] the solid that the points lie on, which is excluded; -1 for a plane.
      plane_casters: The planes to test, in addition to `casters`.

    Returns:
      [P, C] bool, true in shadow.
    """
    point, is_in_frustum = xp.apply_fusion_barrier(_snap_to_shadow_map(light, point, scene.znear))
    to_light = xp.apply_fusion_barrier(light.get_direction_from(point))

    hit_count = xp.make_varying_zeros(is_in_frustum.shape, receiver_row)
    for rows, group in zip(_partition_rows(scene), (casters.capsules, casters.shapes), strict=True):
        if not len(rows):
            continue
        group = jax.tree.map(lambda x: x[:, None] if np.ndim(x) else x, group)  # [K, 1, C]
        light_depth = (group.center - light.pose.origin).dot(light.pose.axes.z)
        is_in_range = _is_in_shadow_map_range(scene, light_depth)
        is_enabled = is_in_range & (receiver_row != rows[:, None, None])
        weight = xp.apply_fusion_barrier(xp.to_int(is_enabled))
        if isinstance(group, Capsule):
            is_hit = hits_capsule(group, point, to_light)
        else:
            is_hit = hits_shape(group, point, to_light)
        hits = xp.apply_fusion_barrier(xp.where(is_hit, weight, 0))
        hit_count = hit_count + xp.sum_leading_axis(hits)
    for pose, (half_width, half_height) in plane_casters:
        distance, x, y = intersect_plane(Pose(pose.origin - point, pose.axes), to_light)
        light_depth = (point + to_light * distance - light.pose.origin).dot(light.pose.axes.z)
        is_hit = (distance > 0) & (abs(x) <= half_width) & (abs(y) <= half_height)
        hit_count = hit_count + xp.to_int(is_hit & _is_in_shadow_map_range(scene, light_depth))
    return is_in_frustum & (hit_count > 0)


def _is_in_shadow_map_range(scene: SceneModel, light_depth: Array) -> Array:
    """Returns whether a caster at `light_depth` along a light's axis is drawn in its shadow map."""
    return (light_depth > scene.znear) & (light_depth < scene.zfar)


def _partition_rows(scene: SceneModel) -> tuple[Array, Array]:
    """Returns the rows of the spheres and capsules, and the rows of the other solids."""
    capsule_types = (GeomType.mjGEOM_SPHERE, GeomType.mjGEOM_CAPSULE)
    is_capsule = np.array([geom_type in capsule_types for geom_type in scene.geom_types])
    return xp.narrow_dtype(np.flatnonzero(is_capsule)), xp.narrow_dtype(np.flatnonzero(~is_capsule))


def _snap_to_shadow_map(light: Light, point: Vec3, znear: float) -> tuple[Vec3, Array]:
    """Moves `point` to the center of its shadow map texel; also returns whether it has one."""
    x, y, z = light.pose.axes.to_local(point - light.pose.origin)
    half_width = light.params.shadow_half_width * (z if light.params.is_spot else 1.0)
    half_size = light.params.shadow_map_size / 2
    # MuJoCo samples the entire map, but renders it into a viewport with a one-texel border.
    x, y = ((xp.floor(c * (half_size / half_width)) + 0.5) * (1 / (half_size - 1)) for c in (x, y))
    is_in_frustum = (xp.maximum(abs(x), abs(y)) < 1) & (z > znear)
    return light.pose.transform_point(Vec3(x * half_width, y * half_width, z)), is_in_frustum
