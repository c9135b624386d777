"""The ray caster's stages: once per scene, per solid, per tile and per pixel.

The stages accept any number of solids, tiles and pixels. `xla_driver` calls them on large arrays,
and `kernel_driver` calls them on the single element of each GPU thread.
"""

from dataclasses import dataclass, replace

import jax
import numpy as np
from jax.tree_util import register_dataclass

from mjx_catpol.numerics import arrays as xp
from mjx_catpol.numerics.arrays import Array
from mjx_catpol.numerics.vectors import Vec3
from mjx_catpol.render.raycast import culling
from mjx_catpol.render.raycast.background import Background, BackgroundShader
from mjx_catpol.render.raycast.bitset import Bitset, count_bits, pack_bits
from mjx_catpol.render.raycast.culling import BoundingSphere, Slab
from mjx_catpol.render.raycast.intersection import MISS_DEPTH
from mjx_catpol.render.raycast.shadows import (
    PlaneCaster,
    ShadowCasters,
    find_casting_planes,
    gather_shadow_casters,
)
from mjx_catpol.render.raycast.skybox import compute_skybox_depth, load_skybox, sample_skybox
from mjx_catpol.render.raycast.tile_shader import DrawList, TileShader
from mjx_catpol.render.raycast.viewport import Rays, Viewport
from mjx_catpol.render.scene.primitives import Solids, Uniforms
from mjx_catpol.render.scene.view import SceneInputs, SceneModel


@register_dataclass
@dataclass(frozen=True)
class Geometry:
    """A batch of frames in camera space."""

    uniforms: Uniforms  # [B]
    solids: Solids  # [G, B]
    screen_bounds: list[Slab]  # [G, B]


@dataclass(frozen=True)
class Frames(Geometry):
    """A `Geometry` with its lists of solids: all values that the pixels of a frame share."""

    casters: ShadowCasters
    opaque_rows: Array  # [K, B] rows of `solids`, in draw order.
    transparent_rows: Array  # [K, B] likewise.


@register_dataclass
@dataclass(frozen=True)
class TileMasks:
    """The result of culling. Leaves are [B T], where tile t of frame b has the index b T + t."""

    opaque: Bitset  # Over `Frames.opaque_rows`.
    transparent: Bitset  # Over `Frames.transparent_rows`.
    may_be_shadowed: Array  # 1 if a shadow may fall on the tile's background, else 0.
    cost: Array  # An estimate of the shading work; 0 if the static image is valid.


@register_dataclass
@dataclass(frozen=True)
class StaticLayers:
    """The precomputed parts of every frame. The last axis of each leaf is T."""

    image: Array  # [P, T] packed. It is the final color of each tile whose cost is 0.
    sky: Array | None = None  # [P, T] packed, if only the camera's orientation is constant.
    background: Background | None = None  # If all uniforms are constant.


@register_dataclass
@dataclass(frozen=True)
class _StaticBounds:
    """The culling inputs of a constant background. Leaves are [T]."""

    mirror_mask: Array
    receivers: BoundingSphere
    shadow_mask: Array  # Whether a static solid may shadow the tile.


class RayCaster:
    """Culls and shades a scene, reusing the parts of the image that are constant.

    Attributes:
      scene: The scene's constants.
      viewport: The tile grid.
      static_layers: The precomputed parts of the image.
    """

    def __init__(self, scene: SceneModel, viewport: Viewport) -> None:
        """Precomputes `static_layers` in NumPy.

        Raises:
          UserError: If a texture is unsupported, or one plane would shadow another.
        """
        self.scene, self.viewport = scene, viewport
        self._background_shader = BackgroundShader(scene)
        self._skybox = load_skybox(scene.model, viewport)
        uniforms, solids = scene.transform_to_camera(scene.get_default_inputs())
        self._background_shader.check_plane_shadows(xp.take_columns(uniforms, np.int32(0)))
        self._casting_plane_indices = find_casting_planes(scene, uniforms, solids)

        rays = viewport.generate_rays(viewport.tile_indices)
        self.static_layers = StaticLayers(image=np.zeros(rays.pixel.x.shape, np.int32))
        self._static_bounds: _StaticBounds | None = None
        if _is_constant(uniforms.camera_axes):
            sky = sample_skybox(self._skybox, uniforms.camera_axes, rays)
            self.static_layers = StaticLayers(image=sky, sky=sky)
        if _is_constant(uniforms):
            self.static_layers, self._static_bounds = self._prerender_scene(uniforms, solids, rays)

    def transform_solids(self, inputs: SceneInputs, row: Array | None = None) -> Geometry:
        """Transforms and bounds the solids of `inputs` [B]: all of them, or only `row` [1]."""
        return self._make_geometry(*self.scene.transform_to_camera(inputs, row))

    def list_solids(self, geometry: Geometry) -> Frames:
        """Lists the shadow casters, and the opaque and transparent solids in draw order."""
        scene, solids = self.scene, geometry.solids
        opaque_rows = xp.narrow_dtype(np.flatnonzero(scene.is_opaque))[:, None]
        # MuJoCo draws transparent solids front to back, then back to front.
        front_to_back = _sort_by_distance(solids, xp.narrow_dtype(np.flatnonzero(~scene.is_opaque)))
        transparent_rows = xp.concatenate([front_to_back, front_to_back[::-1]])

        def add_reflections(rows: Array) -> Array:
            if scene.mirror_index is not None:  # Reflections are farther, so they come first.
                rows = xp.concatenate([rows + scene.solid_count, rows])
            return xp.broadcast_to(rows, (len(rows), solids.frame_count))

        return Frames(
            **vars(geometry),
            casters=gather_shadow_casters(scene, solids),
            opaque_rows=add_reflections(opaque_rows),
            transparent_rows=add_reflections(transparent_rows),
        )

    def cull_tiles(self, frames: Frames, tile_index: Array) -> TileMasks:
        """Finds what may appear in the tiles `tile_index` [T] of each frame."""
        scene, uniforms = self.scene, frames.uniforms
        shape = (frames.solids.frame_count, len(tile_index))

        if self._static_bounds is None:
            receivers = [
                xp.apply_fusion_barrier(
                    culling.compute_plane_bounds(self.viewport, tile_index, plane.half_size, pose)
                )
                for plane, pose in zip(
                    self._background_shader.planes, uniforms.plane_poses, strict=True
                )
            ]
            plane_masks = [sphere.radius >= 0 for sphere in receivers]
            mirror_mask = scene.mirror_index is not None and plane_masks[scene.mirror_index]
            opaque, transparent = self._bin_solids(frames, tile_index, mirror_mask)
            is_caster = np.ones(scene.solid_count, bool)
            may_be_shadowed = _find_shadowed_tiles(frames, is_caster, receivers, shape)
            is_sky_dynamic = self.static_layers.sky is None
            is_dirty = xp.broadcast_to(sum(plane_masks, is_sky_dynamic), shape).ravel() > 0
            is_dirty |= count_bits(opaque) > 0
        else:
            static = xp.take_columns(self._static_bounds, tile_index)
            opaque, transparent = self._bin_solids(frames, tile_index, static.mirror_mask)
            is_dynamic = np.resize(scene.is_dynamic[scene.is_opaque], len(frames.opaque_rows))
            dynamic_solids = [a & b for a, b in zip(opaque, pack_bits(is_dynamic), strict=True)]
            has_dynamic_shadow = _find_shadowed_tiles(
                frames, scene.is_dynamic, [static.receivers], shape
            )
            is_dirty = (count_bits(dynamic_solids) > 0) | has_dynamic_shadow
            may_be_shadowed = (has_dynamic_shadow.reshape(shape) | static.shadow_mask).ravel()
        is_dirty |= count_bits(transparent) > 0
        # Sorting by this key groups tiles with equal solid counts and equal shadow flags.
        may_be_shadowed = xp.to_int(may_be_shadowed)
        work = 2 * count_bits(opaque + transparent) + may_be_shadowed
        cost = xp.apply_fusion_barrier(xp.where(is_dirty, 1 + work, 0))
        return TileMasks(opaque, transparent, may_be_shadowed, cost)

    def shade_tiles(
        self, frames: Frames, masks: TileMasks, flat_index: Array
    ) -> tuple[Array, Array]:
        """Calls `shade_pixels` on all pixels of the tiles `flat_index` [C] of `masks` [B T]."""
        frame_index, tile_index = xp.apply_fusion_barrier(
            divmod(flat_index, self.viewport.tile_count)
        )
        return self.shade_pixels(
            frames,
            frame_index=frame_index,
            rays=self.viewport.generate_rays(tile_index),
            masks=xp.take_columns(masks, flat_index),
            static_layers=xp.take_columns(self.static_layers, tile_index),
        )

    def shade_pixels(
        self,
        frames: Frames,
        *,
        frame_index: Array,
        rays: Rays,
        masks: TileMasks,
        static_layers: StaticLayers,
    ) -> tuple[Array, Array]:
        """Shades P pixels in each of C tiles.

        Args:
          frames: [B] all frames.
          frame_index: [C] the frame of each tile.
          rays: [P, C] the primary rays.
          masks: [C] the culling result of each tile.
          static_layers: [P, C] the precomputed values of these pixels.

        Returns:
          Packed colors [P, C], and the depth of each sample [S, P, C].
        """
        uniforms, casters = xp.take_columns((frames.uniforms, frames.casters), frame_index)
        shader = TileShader(
            scene=self.scene,
            frame_index=frame_index,
            rays=rays,
            background=self._compute_background(uniforms, rays, static_layers),
            uniforms=uniforms,
            casters=casters,
            plane_casters=[
                PlaneCaster(uniforms.plane_poses[i], self._background_shader.planes[i].half_size)
                for i in self._casting_plane_indices
            ],
            solids=frames.solids,
        )
        return shader.shade_tiles(
            opaque=DrawList(frames.opaque_rows, masks.opaque),
            transparent=DrawList(frames.transparent_rows, masks.transparent),
            may_be_shadowed=masks.may_be_shadowed,
        )

    def _prerender_scene(
        self, uniforms: Uniforms, solids: Solids, rays: Rays
    ) -> tuple[StaticLayers, _StaticBounds]:
        """Renders the scene without its dynamic solids, and bounds each tile's shadow receivers."""
        scene, tile_index = self.scene, self.viewport.tile_indices
        background = self._compute_background(uniforms, rays, self.static_layers)
        mirror_mask = (background.max_solid_depth > background.depth).any((0, 1))

        # A NaN center fails every intersection test.
        is_dynamic = np.resize(scene.is_dynamic, scene.row_count)[:, None]
        center = xp.select_tree(is_dynamic, Vec3(np.nan, np.nan, np.nan), solids.bounds.center)
        solids = replace(
            solids,
            shape=replace(solids.shape, center=center),
            bounds=replace(solids.bounds, center=center),
        )
        frames = self.list_solids(self._make_geometry(uniforms, solids))
        ones = np.ones_like(tile_index)
        opaque, transparent = self._bin_solids(frames, tile_index, mirror_mask)
        image, depth = self.shade_pixels(
            frames,
            frame_index=np.zeros_like(tile_index),
            rays=rays,
            masks=TileMasks(opaque, transparent, may_be_shadowed=ones, cost=ones),
            static_layers=replace(self.static_layers, background=background),
        )

        receiver_depth = background.receiver_depth[None]
        is_receiver = np.concatenate([depth < background.depth, receiver_depth < MISS_DEPTH])
        points = rays.pixel * np.concatenate([depth, receiver_depth])
        receivers = culling.compute_point_bounds(
            Vec3(*(c.reshape(-1, len(tile_index)) for c in points)),
            is_receiver.reshape(-1, len(tile_index)),
        )
        shadow_mask = _find_shadowed_tiles(
            frames, ~scene.is_dynamic, [receivers], (1, len(tile_index))
        )
        return (
            StaticLayers(image=image, background=background),
            _StaticBounds(mirror_mask, receivers, shadow_mask),
        )

    def _make_geometry(self, uniforms: Uniforms, solids: Solids) -> Geometry:
        bounds = culling.compute_screen_bounds(self.viewport, solids.shape, self.scene.znear)
        return Geometry(uniforms, solids, bounds)

    def _bin_solids(self, frames: Frames, tile_index: Array, mirror_mask: Array) -> list[Bitset]:
        """Returns the opaque and transparent bitsets, without reflections outside `mirror_mask`."""
        ray, bitsets = self.viewport.compute_ray(tile_index), []
        for rows in (frames.opaque_rows, frames.transparent_rows):
            reflection_count = 0 if self.scene.mirror_index is None else len(rows) // 2
            original_bits = pack_bits(np.arange(len(rows)) >= reflection_count)
            words = zip(
                culling.bin_solids(ray, frames.screen_bounds, rows), original_bits, strict=True
            )
            bitsets.append([xp.where(mirror_mask, a, a & b).ravel() for a, b in words])
        return bitsets

    def _compute_background(
        self, uniforms: Uniforms, rays: Rays, static_layers: StaticLayers
    ) -> Background:
        """Returns the background of `rays`, reusing any part that `static_layers` holds."""
        if static_layers.background is not None:
            return static_layers.background
        sky_color = static_layers.sky
        if sky_color is None:
            sky_color = sample_skybox(self._skybox, uniforms.camera_axes, rays)
            sky_color = xp.apply_fusion_barrier(sky_color)
        sky_depth = compute_skybox_depth(self._skybox, uniforms.camera_axes, rays, self.scene.zfar)
        return self._background_shader.shade_tiles(uniforms, rays, sky_color, sky_depth)


def _find_shadowed_tiles(
    frames: Frames, is_caster: np.ndarray, receivers: list[BoundingSphere], shape: tuple[int, int]
) -> Array:
    """Returns [B T] whether a solid in the mask `is_caster` [G] may shadow any `receivers`."""
    mask = xp.broadcast_to(np.False_, shape)
    caster_rows = xp.narrow_dtype(np.flatnonzero(is_caster))
    for light in frames.uniforms.shadow_lights if len(caster_rows) else ():
        for spheres in receivers:
            mask = mask | culling.find_shadowed_tiles(
                light, frames.solids.bounds, caster_rows, spheres
            )
    return mask.ravel()


def _sort_by_distance(solids: Solids, rows: np.ndarray) -> Array:
    """Returns `rows` [K] as [K, B], stably sorted by distance from the camera, with NaN last."""
    if len(rows) < 2:
        return rows[:, None]
    bounds = xp.take_rows(solids.bounds, rows)
    distance = xp.minimum(bounds.center.norm() - bounds.half_length - bounds.radius, MISS_DEPTH)
    # A rank sort, which has no data-dependent control flow. K is small.
    index = np.arange(len(rows), dtype=np.int32)
    other, is_earlier = distance[:, None], (index[:, None] < index)[..., None]
    rank = xp.sum_leading_axis(xp.to_int(xp.where(is_earlier, other <= distance, other < distance)))
    return xp.sum_leading_axis(xp.where(rank[:, None] == index[:, None], rows[:, None, None], 0))


def _is_constant(tree: object) -> bool:
    """Returns whether all leaves of `tree` are scalars, and so equal in every frame."""
    return not any(np.ndim(leaf) for leaf in jax.tree.leaves(tree))
