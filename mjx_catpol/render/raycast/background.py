"""The background layer, made of the planes and the skybox, over which solids are composited."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
from jax.tree_util import register_dataclass

from mjx_catpol.numerics import arrays as xp
from mjx_catpol.numerics.arrays import Array
from mjx_catpol.numerics.vectors import Pose, Vec3
from mjx_catpol.render.raycast import color
from mjx_catpol.render.raycast.intersection import MISS_DEPTH, intersect_plane
from mjx_catpol.render.raycast.planes import Plane, is_front_facing, load_plane
from mjx_catpol.render.raycast.viewport import Rays
from mjx_catpol.render.scene.primitives import Uniforms
from mjx_catpol.render.scene.view import SceneModel

# The part of a plane that is tested for shadows from other planes. It excludes shared edges.
_INTERIOR_FRACTION = 0.95


@register_dataclass
@dataclass(frozen=True)
class TransparentPlaneHit:
    """The fragments of a plane that is transparent or back-facing."""

    depth: Array  # [S, P, C]
    pass_colors: list[Array]  # [P, C] packed, one per lighting pass.
    alpha: Array  # [C], 0 where the plane is opaque.


@register_dataclass
@dataclass(frozen=True)
class Background:
    """The fragments of the planes and the skybox.

    Attributes:
      depth: [S, P, C] the depth of the nearest opaque plane or the skybox, or `MISS_DEPTH`.
      pass_colors: [S, P, C] packed colors, one array per lighting pass.
      receiver_depth: [P, C] the depth at which each pixel is tested for shadows.
      max_solid_depth: [S, P, C] the depth beyond which solids are occluded. It exceeds `depth`
        only in the mirror.
      reflection_color: [S, P, C] the packed color of the other planes' reflections.
      transparent_hits: One entry per plane that can be transparent.
    """

    depth: Array
    pass_colors: tuple[Array, ...]
    receiver_depth: Array
    max_solid_depth: Array
    reflection_color: Array
    transparent_hits: tuple[TransparentPlaneHit, ...]


class BackgroundShader:
    """Computes the `Background` of a scene.

    Attributes:
      planes: The scene's planes, in the order of `Uniforms.plane_poses`.
    """

    def __init__(self, scene: SceneModel) -> None:
        self._scene = scene
        self.planes = [load_plane(scene.model, element) for element in scene.planes]

    def check_plane_shadows(self, uniforms: Uniforms) -> None:
        """Raises a `UserError` if one plane would shadow another, given scalar `uniforms`."""
        x, y = np.meshgrid(*[np.linspace(-1, 1, 8, dtype=np.float32) * _INTERIOR_FRACTION] * 2)
        for caster_index, receiver_index in itertools.permutations(range(len(self.planes)), 2):
            half_width, half_height = self.planes[caster_index].half_size
            caster_pose = uniforms.plane_poses[caster_index]
            point = caster_pose.transform_point(Vec3(x * half_width, y * half_height, 0.0))

            half_width, half_height = self.planes[receiver_index].half_size
            receiver_pose = uniforms.plane_poses[receiver_index]
            relative_pose = Pose(receiver_pose.origin - point, receiver_pose.axes)
            for light in uniforms.shadow_lights:
                hit = intersect_plane(relative_pose, -light.get_direction_from(point))
                extent = xp.maximum(abs(hit.x) / half_width, abs(hit.y) / half_height)
                is_hit = (hit.depth > 0) & (extent < _INTERIOR_FRACTION)
                if np.any(is_hit & is_front_facing(relative_pose)):
                    self._scene.planes[caster_index].raise_unsupported(
                        self._scene.model, "the shadow of one plane on another"
                    )

    def shade_tiles(
        self, uniforms: Uniforms, rays: Rays, sky_color: Array, sky_depth: Array
    ) -> Background:
        """Returns the background of C tiles.

        Args:
          uniforms: [C] the lights and planes of each tile's frame.
          rays: The primary rays of each tile.
          sky_color: [P, C] the packed color of the skybox.
          sky_depth: [S, P, C] the depth of the skybox.
        """
        mirror_index, shape = self._scene.mirror_index, rays.sample.x.shape
        depth, black = sky_depth, xp.broadcast_to(np.int32(0), shape)
        colors = (xp.broadcast_to(sky_color, shape), *(black for _ in uniforms.shadow_lights))
        receiver_depth = xp.broadcast_to(MISS_DEPTH, shape[1:])
        is_mirror, transparent_hits = np.False_, []
        for i, (plane, pose) in enumerate(zip(self.planes, uniforms.plane_poses, strict=True)):
            plane_depth = xp.apply_fusion_barrier(self._compute_depth(plane, pose, rays))
            plane_colors = plane.shade_pixels(pose, uniforms.lights, rays, plane_depth < sky_depth)
            is_opaque = plane.is_opaque(pose)
            if np.ndim(is_opaque) or not is_opaque:  # Not constantly opaque.
                alpha = xp.where(is_opaque, 0.0, plane.compute_alpha(pose))
                alpha = xp.broadcast_to(alpha, shape[-1:])
                transparent_hits.append(TransparentPlaneHit(plane_depth, plane_colors, alpha))
            is_nearest = is_opaque & (plane_depth < depth)
            depth, colors = xp.select_tree(
                is_nearest, (plane_depth, tuple(plane_colors)), (depth, colors)
            )
            is_mirror = xp.where(is_nearest, i == mirror_index, is_mirror)
            pixel_depth = intersect_plane(pose, rays.pixel).depth
            is_covered = xp.sum_leading_axis(xp.to_int(is_nearest)) > 0
            receiver_depth = xp.where(is_covered, pixel_depth, receiver_depth)

        background = Background(
            depth=depth,
            pass_colors=colors,
            receiver_depth=receiver_depth,
            max_solid_depth=xp.where(is_mirror, MISS_DEPTH, depth),
            reflection_color=black,
            transparent_hits=tuple(transparent_hits),
        )
        if mirror_index is None:
            return background
        return self._add_reflections(background, mirror_index, uniforms, rays)

    def _add_reflections(
        self, background: Background, mirror_index: int, uniforms: Uniforms, rays: Rays
    ) -> Background:
        """Adds the reflections of the other planes in the mirror."""
        mirror_pose = uniforms.plane_poses[mirror_index]
        reflectance = self._scene.planes[mirror_index].reflectance
        lights = [light.reflect_in_plane(mirror_pose) for light in uniforms.lights]
        reflection_color, max_depth = background.reflection_color, background.max_solid_depth
        for i, (plane, pose) in enumerate(zip(self.planes, uniforms.plane_poses, strict=True)):
            if i == mirror_index:
                continue
            reflected_pose = pose.reflect_in_plane(mirror_pose)
            depth = self._compute_depth(plane, reflected_pose, rays)
            has_same_facing = is_front_facing(reflected_pose) == is_front_facing(pose)
            is_visible = has_same_facing & (depth > background.depth) & (depth < max_depth)
            reflected = replace(plane, material=plane.material.apply_reflectance(reflectance))
            pass_colors = reflected.shade_pixels(reflected_pose, lights, rays, is_visible)
            alpha = 1 - (1 - plane.compute_alpha(pose)) ** 2  # MuJoCo blends twice.
            blended = color.blend_alpha(reflection_color, color.sum_saturating(pass_colors), alpha)
            reflection_color = xp.where(is_visible, blended, reflection_color)
            max_depth = xp.where(is_visible & plane.is_opaque(pose), depth, max_depth)
        return replace(background, reflection_color=reflection_color, max_solid_depth=max_depth)

    def _compute_depth(self, plane: Plane, pose: Pose, rays: Rays) -> Array:
        """Returns sample depths [S, P, C], clipped by the plane's edges, `znear` and `zfar`."""
        depth, x, y = intersect_plane(pose, rays.sample)
        half_width, half_height = plane.half_size
        is_hit = (abs(x) <= half_width) & (abs(y) <= half_height)
        is_in_range = (depth > self._scene.znear) & (depth < self._scene.zfar)
        return xp.where(is_hit & is_in_range, depth, MISS_DEPTH)
