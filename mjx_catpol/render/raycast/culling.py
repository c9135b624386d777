"""Conservative tests of which solids, planes and shadows can appear in each tile."""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from mjx_catpol.numerics import arrays as xp
from mjx_catpol.numerics.arrays import Array
from mjx_catpol.numerics.vectors import Pose, Vec3
from mjx_catpol.render.raycast.bitset import WORD_SIZE, Bitset
from mjx_catpol.render.raycast.intersection import (
    MISS_DEPTH,
    compute_support,
    intersect_plane,
    may_hit_capsule,
)
from mjx_catpol.render.raycast.viewport import TILE_SIZE, Viewport
from mjx_catpol.render.scene.primitives import Capsule, Light, Shape


class BoundingSphere(NamedTuple):
    """One sphere per tile, around the surfaces in it. A radius of -1 denotes an empty sphere."""

    center: Vec3
    radius: Array


class Slab(NamedTuple):
    """The rays of the viewport for which `abs(normal.dot(ray)) <= half_width`."""

    normal: Vec3
    half_width: Array


def _append_tile_axis[T](tree: T) -> T:
    """Reshapes leaves [..., B] to [..., B, 1], which broadcasts against T."""
    return jax.tree.map(lambda x: x[..., None] if np.ndim(x) else x, tree)


def _take_row[T](table: T, row: Array) -> T:
    """Returns the row `row` [] of each leaf [G, B] as [B, 1], which broadcasts against T."""
    return xp.apply_fusion_barrier(_append_tile_axis(xp.take_rows(table, row)))


def compute_screen_bounds(viewport: Viewport, shapes: Shape, znear: float) -> list[Slab]:
    """Returns three slabs [G, B] that contain the center of each tile that a solid overlaps.

    In screen space, they pass through the solid's center: a horizontal one, a vertical one and one
    along the solid's own axis.

    Args:
      viewport: The tile grid.
      shapes: [G, B] solids in camera space.
      znear: The depth of the near clipping plane.
    """
    depth_extent = compute_support(shapes, Vec3(0.0, 0.0, 1.0))
    min_depth = xp.maximum(-shapes.center.z - depth_extent, znear)
    is_in_front = depth_extent - shapes.center.z > znear
    slabs = []
    for direction in (Vec3(1.0, 0.0, 0.0), Vec3(0.0, 1.0, 0.0), shapes.inverse_axes.z):
        normal = shapes.center.cross(direction)
        half_width = compute_support(shapes, normal) / min_depth
        half_width = half_width + viewport.compute_tile_margin(normal)
        slabs.append(Slab(normal, xp.where(is_in_front, half_width, -1.0)))
    return xp.apply_fusion_barrier(slabs)


def bin_solids(ray: Vec3, screen_bounds: list[Slab], rows: Array) -> Bitset:
    """Finds the solids that may overlap each tile.

    Args:
      ray: [T] the ray through each tile's center.
      screen_bounds: [G, B] the result of `compute_screen_bounds`.
      rows: [K, B] the solids to test.

    Returns:
      [B, T] bitsets over the K solids.
    """
    solid_count, frame_count = rows.shape
    flat_bounds = xp.ravel_leaves(screen_bounds)

    def set_overlap_bit(start: int, bit_index: Array, word: Array) -> Array:
        row = xp.take_rows(rows, start + bit_index)
        flat_index = row * frame_count + np.arange(frame_count, dtype=np.int32)
        slabs = _append_tile_axis(xp.take_columns(flat_bounds, flat_index))
        a, b, c = (abs(normal.dot(ray)) <= half_width for normal, half_width in slabs)
        return word | (xp.to_int(a & b & c) << bit_index)

    zeros = xp.make_varying_zeros((frame_count, len(ray.x)), screen_bounds[0].half_width)
    return [
        xp.fori_loop(min(WORD_SIZE, solid_count - start), partial(set_overlap_bit, start), zeros)
        for start in range(0, solid_count, WORD_SIZE)
    ]


def find_shadowed_tiles(
    light: Light, bounds: Capsule, caster_rows: np.ndarray, receivers: BoundingSphere
) -> Array:
    """Finds the tiles in which a shadow may fall.

    Args:
      light: [B] a light that casts shadows.
      bounds: [G, B] the bounding capsules of the solids.
      caster_rows: [K] the solids to test.
      receivers: [B, T] or [T] the bounds of each tile's surfaces.

    Returns:
      [B, T] bool.
    """
    light, frame_count = _append_tile_axis(light), bounds.center.x.shape[1]
    center, radius = receivers
    # Snapping to the shadow map's texels displaces a shadow by up to two texels.
    scale = (light.pose.origin - center).norm() if light.params.is_spot else 1
    map_half_width = light.params.shadow_half_width * scale
    margin = radius + map_half_width * (4 / light.params.shadow_map_size)
    center, margin, to_light = xp.apply_fusion_barrier(
        (center, margin, light.get_direction_from(center))
    )

    def accumulate_hit(index: Array, has_hit: Array) -> Array:
        caster = _take_row(bounds, xp.take_rows(caster_rows, index))
        return has_hit | xp.to_int(may_hit_capsule(caster, center, to_light, margin))

    zeros = xp.make_varying_zeros((frame_count, radius.shape[-1]), bounds.center.x)
    return (xp.fori_loop(len(caster_rows), accumulate_hit, zeros) > 0) & (radius >= 0)


def compute_plane_bounds(
    viewport: Viewport, tile_index: Array, half_size: tuple[float, ...], pose: Pose
) -> BoundingSphere:
    """Returns spheres [B, T] around the part of the rectangle at `pose` [B] in each tile [T]."""
    pose, ray = _append_tile_axis(pose), viewport.compute_ray(tile_index)
    eye = pose.axes.to_local(-pose.origin)
    side = xp.where(eye.z < 0, np.float32(-1), np.float32(1))
    to_plane = pose.axes.z * -side
    # Each edge and the eye define a half-space, which the tile must overlap.
    overlaps: Array = True
    for axis, eye_coordinate, size in zip(pose.axes, eye, half_size, strict=False):
        for sign in (-1, 1):
            inward = to_plane * (size - sign * eye_coordinate) - axis * (sign * abs(eye.z))
            overlaps &= inward.dot(ray) + viewport.compute_tile_margin(inward) >= 0

    depth, squared_radius = intersect_plane(pose, ray).depth, np.float32(0)
    for x_offset in (0.5, TILE_SIZE - 0.5):
        for y_offset in (0.5, TILE_SIZE - 0.5):
            corner_ray = viewport.compute_ray(tile_index, x_offset, y_offset)
            corner_depth = intersect_plane(pose, corner_ray).depth
            offset = corner_ray * corner_depth - ray * depth
            squared_distance = xp.where(corner_depth > 0, offset.dot(offset), MISS_DEPTH)
            squared_radius = xp.maximum(squared_radius, squared_distance)
    return BoundingSphere(ray * depth, xp.where(overlaps, xp.sqrt(squared_radius), -1.0))


def compute_point_bounds(points: Vec3, mask: np.ndarray) -> BoundingSphere:
    """Returns spheres [T] around the constant `points` [N, T] that `mask` [N, T] selects."""
    lower = Vec3(*(np.where(mask, c, MISS_DEPTH).min(0) for c in points))
    upper = Vec3(*(np.where(mask, c, -MISS_DEPTH).max(0) for c in points))
    radius = xp.where(mask.any(0), (upper - lower).norm() * 0.5, -1.0)
    return BoundingSphere((lower + upper) * 0.5, radius)
