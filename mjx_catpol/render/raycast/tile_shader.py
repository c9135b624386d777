"""Shades a chunk of tiles, which may belong to different frames of a batch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mjx_catpol.numerics import arrays as xp
from mjx_catpol.numerics.arrays import Array
from mjx_catpol.render.raycast import color
from mjx_catpol.render.raycast.background import Background, TransparentPlaneHit
from mjx_catpol.render.raycast.bitset import Bitset, count_bits, pack_bits, pop_lowest_bit
from mjx_catpol.render.raycast.intersection import SurfaceHit, intersect_shape
from mjx_catpol.render.raycast.lighting import compute_lighting_passes
from mjx_catpol.render.raycast.shadows import PlaneCaster, ShadowCasters, cast_shadow_rays
from mjx_catpol.render.raycast.viewport import Rays
from mjx_catpol.render.scene.primitives import Light, Material, Solids, Uniforms
from mjx_catpol.render.scene.view import SceneModel


@dataclass(frozen=True)
class DrawList:
    """An ordered list of K solids, and the subset that may overlap each tile."""

    rows: Array  # [K, B] rows of `Solids`, in draw order.
    bitset: Bitset  # [B T] or [C] bitsets over the K entries.

    def split_at(self, index: int) -> tuple["DrawList", "DrawList"]:
        """Returns the lists that draw only the entries before `index`, and only the others."""
        masks = pack_bits(np.arange(len(self.rows)) < index)
        words = list(zip(self.bitset, masks, strict=True))
        return (
            replace(self, bitset=[word & mask for word, mask in words]),
            replace(self, bitset=[word & ~mask for word, mask in words]),
        )


@dataclass(frozen=True)
class _Fragments:
    """The shaded samples of one solid per tile."""

    is_visible: Array  # [S, P, C]
    depth: Array  # [S, P, C]
    color: Array  # [S, P, C] packed.
    alpha: Array  # [C]
    is_reflection: Array  # [C]


class _OpaqueState(NamedTuple):
    """The depth and packed color buffers [S, P, C] of the opaque pass."""

    depth: Array
    color: Array


class _BlendState(NamedTuple):
    """Two packed color buffers [S, P, C], whose saturating sum is the color of each sample."""

    foreground: Array  # Solids and reflections.
    background: Array  # Planes and the skybox; black where a solid occludes them.


class _DrawState[T](NamedTuple):
    """The carry of the loop over a draw list."""

    pending: Bitset
    buffers: T


@dataclass(frozen=True)
class TileShader:
    """The inputs for shading a chunk of C tiles.

    Attributes:
      scene: The scene's constants.
      frame_index: [C] the frame of each tile.
      rays: The primary rays of each tile.
      background: The planes and the skybox in each tile.
      uniforms: [C] the lights and planes of each tile's frame.
      casters: [K, C] the shadow casters of each tile's frame.
      plane_casters: [C] the planes that may shadow a solid.
      solids: [G, B] the solids of all frames.
    """

    scene: SceneModel
    frame_index: Array
    rays: Rays
    background: Background
    uniforms: Uniforms
    casters: ShadowCasters
    plane_casters: list[PlaneCaster]
    solids: Solids

    def shade_tiles(
        self, opaque: DrawList, transparent: DrawList, may_be_shadowed: Array
    ) -> tuple[Array, Array]:
        """Draws opaque solids, the background, and transparent solids and planes, in order.

        Args:
          opaque: The opaque solids of each tile.
          transparent: The transparent solids of each tile.
          may_be_shadowed: [C] whether a shadow may fall on the tile's background.

        Returns:
          Packed pixel colors [P, C], and the depth buffer [S, P, C] of the opaque pass.
        """
        background = self.background
        depth, foreground = self._draw_solids(
            opaque,
            self._draw_opaque_solid,
            _OpaqueState(depth=background.max_solid_depth, color=background.reflection_color),
        )
        background_color = self._light_background(may_be_shadowed)
        background_color = xp.where(depth < background.depth, 0, background_color)
        buffers = _BlendState(foreground=foreground, background=background_color)
        return color.resolve_samples(self._blend_transparent(transparent, depth, buffers)), depth

    def _blend_transparent(self, solids: DrawList, depth: Array, buffers: _BlendState) -> Array:
        """Returns packed sample colors [S, P, C], with the transparent solids and planes blended.

        MuJoCo blends front to back, then back to front, and sorts planes as the farthest geoms.
        So both passes over the planes come between the two passes over the solids.
        """
        hits = self.background.transparent_hits
        blend_solid = partial(self._blend_transparent_solid, depth)
        # Without planes, one loop makes both passes, so the shader is compiled once.
        second_pass_count = np.count_nonzero(~self.scene.is_opaque) if hits else 0
        first_pass, second_pass = solids.split_at(len(solids.rows) - int(second_pass_count))
        samples = color.add_saturating(*self._draw_solids(first_pass, blend_solid, buffers))
        for hit in hits + hits[::-1]:
            blend_plane = partial(self._blend_transparent_plane, hit, depth)
            samples = xp.apply_if((hit.alpha > 0).any(), blend_plane, samples)
        if not second_pass_count:
            return samples
        buffers = _BlendState(foreground=samples, background=samples * 0)
        return color.add_saturating(*self._draw_solids(second_pass, blend_solid, buffers))

    def _draw_solids[T](
        self, draw_list: DrawList, draw_solid: Callable[[Array, T], T], buffers: T
    ) -> T:
        """Calls `draw_solid` with each tile's next row, or -1, until all tiles have finished."""
        if not draw_list.bitset:
            return buffers

        def draw_next_solid(state: _DrawState[T]) -> _DrawState[T]:
            index, pending = xp.apply_fusion_barrier(pop_lowest_bit(state.pending))
            row = xp.where(index < 0, -1, self._gather_rows(draw_list.rows, index))
            return _DrawState(pending, draw_solid(xp.apply_fusion_barrier(row), state.buffers))

        def has_pending_solids(state: _DrawState[T]) -> Array:
            return count_bits(state.pending).any()

        initial_state = _DrawState(draw_list.bitset, xp.mark_varying(buffers, self.frame_index))
        return xp.while_loop(has_pending_solids, draw_next_solid, initial_state).buffers

    def _draw_opaque_solid(self, row: Array, state: _OpaqueState) -> _OpaqueState:
        fragments = self._shade_solid(row, state.depth, receives_shadows=True)
        updated = _OpaqueState(fragments.depth, fragments.color)
        return xp.select_tree(fragments.is_visible, updated, state)

    def _blend_transparent_solid(self, depth: Array, row: Array, state: _BlendState) -> _BlendState:
        fragments = self._shade_solid(row, depth, receives_shadows=False)
        # A reflection is blended with the foreground only, and any other solid with both buffers.
        merged = _BlendState(color.add_saturating(*state), state.background * 0)
        destination = xp.select_tree(fragments.is_reflection, state, merged)
        blended = color.blend_alpha(destination.foreground, fragments.color, fragments.alpha)
        return xp.select_tree(fragments.is_visible, destination._replace(foreground=blended), state)

    def _blend_transparent_plane(
        self, hit: TransparentPlaneHit, depth: Array, samples: Array
    ) -> Array:
        is_visible = hit.depth < xp.minimum(depth, self.background.depth)
        blended = color.blend_alpha(samples, color.sum_saturating(hit.pass_colors), hit.alpha)
        return xp.where(is_visible, blended, samples)

    def _light_background(self, may_be_shadowed: Array) -> Array:
        """Sums the background's lighting passes, omitting each where its light is occluded."""
        receiver_depth = self.background.receiver_depth

        def cast_rays(light: Light, _: Array) -> Array:
            point, receiver_row = self.rays.pixel * receiver_depth, self.frame_index * 0 - 1
            return cast_shadow_rays(self.scene, self.casters, light, point, receiver_row)

        total, *shadow_passes = self.background.pass_colors
        for light, pass_color in zip(self.uniforms.shadow_lights, shadow_passes, strict=True):
            is_shadowed = xp.make_varying_zeros(receiver_depth.shape, self.frame_index) > 0
            is_shadowed = xp.apply_if(may_be_shadowed.any(), partial(cast_rays, light), is_shadowed)
            total = color.add_saturating(total, xp.where(is_shadowed, 0, pass_color))
        return total

    def _shade_solid(self, row: Array, max_depth: Array, receives_shadows: bool) -> _Fragments:
        """Intersects, depth-tests and lights the solid `row` [C] of each tile."""
        scene = self.scene
        shape, material = self._gather_rows((self.solids.shape, self.solids.material), row)
        hit = intersect_shape(shape, self.rays)
        is_reflection = row >= scene.solid_count
        is_visible = (row >= 0) & (hit.depth > scene.znear)
        is_visible &= hit.depth < xp.minimum(max_depth, scene.zfar)
        is_visible &= is_reflection == (hit.depth > self.background.depth)
        packed_color = self.rays.apply_if_covered(
            is_visible,
            lambda _: self._light_solid(row, material, hit, is_visible, receives_shadows),
            np.zeros(is_visible.shape, np.int32),
        )
        return _Fragments(
            is_visible=is_visible,
            depth=hit.depth,
            color=packed_color,
            alpha=material.alpha,
            is_reflection=is_reflection,
        )

    def _light_solid(
        self,
        row: Array,
        material: Material,
        hit: SurfaceHit,
        is_visible: Array,
        receives_shadows: bool,
    ) -> Array:
        """Returns the packed colors [S, P, C] of `hit`, which are valid where `is_visible`."""
        scene, lights = self.scene, self.uniforms.lights
        is_reflection = row >= scene.solid_count
        # As in OpenGL, the samples of a pixel share one light and shadow lookup.
        sample_count = xp.maximum(xp.sum_leading_axis(xp.to_float(is_visible)), 1.0)
        mean_depth = xp.sum_leading_axis(xp.where(is_visible, hit.pixel_depth, 0.0)) / sample_count
        point = self.rays.pixel * xp.apply_fusion_barrier(mean_depth)
        if scene.mirror_index is not None:
            mirror_pose = self.uniforms.plane_poses[scene.mirror_index]
            reflected = tuple(light.reflect_in_plane(mirror_pose) for light in lights)
            lights = xp.apply_fusion_barrier(xp.select_tree(is_reflection, reflected, lights))

        def cast_rays(light: Light, _: Array) -> Array:
            return cast_shadow_rays(scene, self.casters, light, point, row, self.plane_casters)

        rgb, *shadow_passes = compute_lighting_passes(lights, material, point, hit.normal)
        for light, pass_rgb in zip(self.uniforms.shadow_lights, shadow_passes, strict=True):
            if receives_shadows:
                is_occluded = self.rays.apply_if_covered(
                    ~is_reflection, partial(cast_rays, light), np.zeros(mean_depth.shape, bool)
                )
                pass_rgb *= xp.apply_fusion_barrier(xp.to_float(~(is_occluded & ~is_reflection)))
            rgb += color.clamp_rgb(pass_rgb)
        return xp.broadcast_to(color.pack_rgb(rgb), is_visible.shape)

    def _gather_rows[T](self, table: T, row: Array) -> T:
        """Returns `leaf[row, frame_index]` [C] for each leaf [K, B] of `table`."""
        flat_table = xp.ravel_leaves(table)
        flat_index = xp.apply_fusion_barrier(row * self.solids.frame_count + self.frame_index)
        return xp.take_columns(flat_table, flat_index)
