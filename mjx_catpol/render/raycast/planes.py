"""Shading of finite planes, with per-vertex lighting and textures."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import mujoco
import numpy as np

from mjx_catpol.numerics import arrays as xp
from mjx_catpol.numerics.arrays import Array
from mjx_catpol.numerics.vectors import Pose, Vec3
from mjx_catpol.render.raycast import color
from mjx_catpol.render.raycast.intersection import PlaneHit, intersect_plane
from mjx_catpol.render.raycast.lighting import compute_lighting_passes
from mjx_catpol.render.raycast.texture import Texture, build_texture
from mjx_catpol.render.raycast.viewport import Rays
from mjx_catpol.render.scene import elements
from mjx_catpol.render.scene.primitives import Light, Material

_MAX_GRID_CELL_COUNT = 198  # MuJoCo's limit, along one side of a plane.
_BACK_FACE_ALPHA = 0.3  # MuJoCo scales the alpha of a back-facing plane by this.


def is_front_facing(pose: Pose) -> Array:
    """Returns whether the origin is on the positive z side of the plane with the given `pose`."""
    return pose.origin.dot(pose.axes.z) <= 0


@dataclass(frozen=True)
class Plane:
    """The constant properties of a plane geom. Its methods take its pose in camera space.

    Attributes:
      half_size: The half lengths along the local x and y axes.
      grid_spacing: The third entry of `geom_size`, which sets the tessellation.
      material: The surface material.
      texture: The texture, if any.
      texture_repeat: The texture's repetitions across the entire plane, along x and y.
    """

    half_size: tuple[float, ...]
    grid_spacing: float
    material: Material
    texture: Texture | None = None
    texture_repeat: tuple[float, ...] = ()

    def is_opaque(self, pose: Pose) -> Array:
        """Returns whether the plane occludes what is behind it."""
        return is_front_facing(pose) & (self.material.alpha >= elements.MIN_OPAQUE_ALPHA)

    def compute_alpha(self, pose: Pose) -> Array:
        """Returns the plane's opacity, which is reduced if it is back-facing."""
        scale = xp.where(is_front_facing(pose), np.float32(1), _BACK_FACE_ALPHA)
        return self.material.alpha * scale

    def shade_pixels(
        self, pose: Pose, lights: Sequence[Light], rays: Rays, is_visible: Array
    ) -> list[Array]:
        """Returns the packed colors [P, C] of each pass, valid where any sample `is_visible`."""
        pass_count = 1 + sum(light.params.shadow_half_width != 0 for light in lights)
        return rays.apply_if_covered(
            is_visible,
            lambda _: self._compute_pass_colors(pose, lights, rays, pass_count),
            [np.zeros(is_visible.shape[1:], np.int32)] * pass_count,
        )

    def _compute_pass_colors(
        self, pose: Pose, lights: Sequence[Light], rays: Rays, pass_count: int
    ) -> list[Array]:
        """Lights and textures the plane at each pixel's center.

        OpenGL lights only the vertices of the plane's grid, whose cells are often larger than a
        spotlight's cone. This therefore interpolates over the triangle at each pixel.
        """
        hit = intersect_plane(pose, rays.pixel)
        (x0, x1, s), (y0, y1, t) = xp.apply_fusion_barrier(
            (self._find_grid_cell(hit.x, axis=0), self._find_grid_cell(hit.y, axis=1))
        )
        is_lower = s + t < 1  # Which of the cell's two triangles contains the hit.
        vertices = (  # x, y and barycentric weight
            (x1, y0, xp.minimum(s, 1 - t)),
            (x0, y1, xp.minimum(1 - s, t)),
            (xp.where(is_lower, x0, x1), xp.where(is_lower, y0, y1), abs(s + t - 1)),
        )
        passes = [Vec3(0.0, 0.0, 0.0)] * pass_count
        for x, y, weight in vertices:
            point = pose.origin + pose.axes.x * x + pose.axes.y * y
            vertex_passes = compute_lighting_passes(lights, self.material, point, pose.axes.z)
            passes = [
                total + color.clamp_rgb(rgb) * weight
                for total, rgb in zip(passes, vertex_passes, strict=True)
            ]
        if self.texture is not None:
            lod = self.texture.compute_lod(
                rays.compute_uv_derivatives(lambda r: self._compute_uv(intersect_plane(pose, r)))
            )
            texel = self.texture.sample_trilinear(*self._compute_uv(hit), lod)
            passes = [Vec3(*(a * b for a, b in zip(rgb, texel, strict=True))) for rgb in passes]
        return xp.apply_fusion_barrier([color.pack_rgb(rgb) for rgb in passes])

    def _compute_uv(self, hit: PlaneHit) -> tuple[Array, Array]:
        (half_width, half_height), (u_repeat, v_repeat) = self.half_size, self.texture_repeat
        u = hit.x * (u_repeat / 2 / half_width) + u_repeat / 2
        return u, v_repeat / 2 - hit.y * (v_repeat / 2 / half_height)

    def _find_grid_cell(self, coordinate: Array, axis: int) -> tuple[Array, Array, Array]:
        """Returns the grid lines on both sides of `coordinate`, and its fraction between them."""
        half_size = self.half_size[axis]
        cell_size = 2 * max(self.grid_spacing, half_size / _MAX_GRID_CELL_COUNT)
        limit = half_size * (1 - 1e-6)
        lower = xp.floor(xp.clip(coordinate, -limit, limit) * (1 / cell_size)) * cell_size
        lower, upper = xp.maximum(lower, -half_size), xp.minimum(lower + cell_size, half_size)
        return lower, upper, (coordinate - lower) / (upper - lower)


def load_plane(model: mujoco.MjModel, element: elements.Element) -> Plane:
    """Reads the plane geom `element` and builds its texture."""
    *half_size, grid_spacing = element.read_field(model, "size").tolist()
    plane = Plane(tuple(half_size), grid_spacing, elements.stack_materials([element]))
    if element.texture_id < 0:
        return plane
    repeat = model.mat_texrepeat[element.material_id]
    scale = half_size if model.mat_texuniform[element.material_id] else 1
    repeat = np.where(repeat > 0, repeat, 1) * scale
    texture = build_texture(elements.read_texture(model, element.texture_id)[None], wraps=True)
    return replace(plane, texture=texture, texture_repeat=tuple(repeat.tolist()))
