"""The skybox: a cube map that is sampled by world-space direction."""

import mujoco
import numpy as np

from mjx_catpol.numerics import arrays as xp
from mjx_catpol.numerics.arrays import Array
from mjx_catpol.numerics.vectors import Axes, Vec3
from mjx_catpol.render.raycast import color
from mjx_catpol.render.raycast.intersection import MISS_DEPTH
from mjx_catpol.render.raycast.texture import Texture, build_texture
from mjx_catpol.render.raycast.viewport import Rays, Viewport
from mjx_catpol.render.scene.elements import read_texture

# MuJoCo draws the skybox on a closed vertical cylinder centered on the camera. This is its radius
# and its half height, as a fraction of `zfar`.
_CYLINDER_SIZE_FRACTION = 0.7


def load_skybox(model: mujoco.MjModel, viewport: Viewport) -> Texture | None:
    """Returns the model's first skybox texture, or None if it has none."""
    (texture_ids,) = np.nonzero(model.tex_type == mujoco.mjtTexture.mjTEXTURE_SKYBOX)
    if not len(texture_ids):
        return None
    image = read_texture(model, texture_ids[0])
    size = image.shape[1]
    faces = np.broadcast_to(image.reshape(-1, size, size, 3), (6, size, size, 3))
    # Corner pixels subtend the smallest angle. Mipmap levels finer than that are never sampled.
    half_diagonal = np.hypot(viewport.height, viewport.width) * viewport.pixel_size / 2
    texels_per_pixel = size / 2 * viewport.pixel_size / (1 + half_diagonal**2)
    return build_texture(faces, wraps=False, base_level=int(np.log2(max(texels_per_pixel, 1))))


def compute_skybox_depth(
    skybox: Texture | None, camera_axes: Axes, rays: Rays, zfar: float
) -> Array:
    """Returns sample depths [S, P, C], which are `MISS_DEPTH` if `skybox` is None."""
    if skybox is None:
        return xp.broadcast_to(MISS_DEPTH, rays.sample.x.shape)
    x, y, z = camera_axes.to_parent(rays.sample)
    return xp.rsqrt(xp.maximum(x * x + y * y, z * z)) * (_CYLINDER_SIZE_FRACTION * zfar)


def sample_skybox(skybox: Texture | None, camera_axes: Axes, rays: Rays) -> Array:
    """Returns packed colors [P, C], which are black if `skybox` is None."""
    if skybox is None:
        return xp.broadcast_to(np.int32(0), rays.pixel.x.shape)

    def to_cube_space(ray: Vec3) -> Vec3:
        world_ray = camera_axes.to_parent(ray)
        return Vec3(world_ray.x, world_ray.z, -world_ray.y)

    x, y, z = pixel_direction = to_cube_space(rays.pixel)
    is_z_major = abs(z) >= xp.maximum(abs(x), abs(y))
    is_x_major = ~is_z_major & (abs(x) >= abs(y))

    def get_major_coordinate(direction: Vec3) -> Array:
        return xp.where(is_z_major, direction.z, xp.where(is_x_major, direction.x, direction.y))

    is_negative = get_major_coordinate(pixel_direction) < 0
    sign = xp.where(is_negative, np.float32(-1), np.float32(1))

    def compute_uv(direction: Vec3) -> tuple[Array, Array]:
        """Projects `direction` onto the pixel's cube face, in OpenGL's convention."""
        dx, dy, dz = direction
        scale = 0.5 / (sign * get_major_coordinate(direction))
        u = xp.where(is_z_major, sign * dx, xp.where(is_x_major, -sign * dz, dx))
        v = xp.where(is_z_major | is_x_major, -dy, sign * dz)
        return u * scale + 0.5, v * scale + 0.5

    # Faces are ordered +x, -x, +y, -y, +z, -z.
    face = xp.to_int(is_z_major) * 4 + xp.to_int(~is_z_major & ~is_x_major) * 2
    face = face + xp.to_int(is_negative)
    derivatives = rays.compute_uv_derivatives(lambda ray: compute_uv(to_cube_space(ray)))
    lod = skybox.compute_lod(derivatives)
    return color.pack_rgb(skybox.sample_trilinear(*compute_uv(pixel_direction), lod, face))
