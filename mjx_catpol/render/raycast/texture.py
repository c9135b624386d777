"""Mipmapped textures with OpenGL's trilinear filtering."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mjx_catpol.numerics import arrays as xp
from mjx_catpol.numerics.arrays import Array
from mjx_catpol.numerics.vectors import Vec3, make_vec3


@dataclass(frozen=True)
class Texture:
    """A mipmap chain. A texel is K bytes, and its color is `color_origin + texel @ color_basis`.

    Attributes:
      texel_quads: [K, N] int32. Each entry packs the 2x2 bytes that one bilinear lookup reads.
      level_offsets: [levels] the index in `texel_quads` at which each mipmap level starts.
      color_origin: [3] RGB in [0, 255].
      color_basis: [K, 3], where K is 1 or 3.
      width: The width of level 0, in texels.
      height: The height of level 0, in texels.
      wraps: Whether coordinates repeat. Otherwise they are clamped to the edge.
    """

    texel_quads: np.ndarray
    level_offsets: np.ndarray
    color_origin: np.ndarray
    color_basis: np.ndarray
    width: int
    height: int
    wraps: bool

    def compute_lod(self, uv_derivatives: Sequence[tuple[Array, Array]]) -> Array:
        """Returns the fractional mipmap level, given (du, dv) per pixel along x and along y."""
        x_squared, y_squared = (
            (du * self.width) ** 2 + (dv * self.height) ** 2 for du, dv in uv_derivatives
        )
        lod = xp.log(xp.maximum(xp.maximum(x_squared, y_squared), 1.0)) * float(0.5 / np.log(2))
        return xp.minimum(lod, len(self.level_offsets) - 1.0)

    def sample_trilinear(self, u: Array, v: Array, lod: Array, face: Array = 0) -> Vec3:
        """Returns RGB in [0, 1] at the normalized coordinates (u, v) of `face`."""
        if self.wraps:
            u, v = u - xp.floor(u), v - xp.floor(v)
        u, v, lod = xp.apply_fusion_barrier((u, v, lod))
        fine_level = xp.to_int(lod)
        coarse_level = xp.minimum(fine_level + 1, len(self.level_offsets) - 1)
        fine_texel = self._sample_bilinear(u, v, fine_level, face)
        coarse_texel = self._sample_bilinear(u, v, coarse_level, face)
        rgb = make_vec3(self.color_origin / 255)
        for fine, coarse, basis in zip(fine_texel, coarse_texel, self.color_basis, strict=True):
            coefficient = fine + (coarse - fine) * (lod - xp.to_float(fine_level))
            rgb += make_vec3(basis / 255) * xp.apply_fusion_barrier(coefficient)
        return rgb

    def _sample_bilinear(self, u: Array, v: Array, level: Array, face: Array) -> list[Array]:
        """Returns the K interpolated coefficients in one mipmap level."""
        width, height = xp.maximum(self.width >> level, 1), xp.maximum(self.height >> level, 1)
        x, y = u * xp.to_float(width) + 0.5, v * xp.to_float(height) + 0.5
        offset: Array = 0
        for i, level_offset in enumerate(self.level_offsets):  # Selects vectorize; gathers do not.
            offset = xp.where(level == i, level_offset, offset)
        index = xp.apply_fusion_barrier(
            offset + (face * (height + 1) + xp.to_int(y)) * (width + 1) + xp.to_int(x)
        )
        x_weight, y_weight = x - xp.floor(x), y - xp.floor(y)
        coefficients = []
        for quads in self.texel_quads:
            quad = xp.take_columns(quads, index)
            a, b, c, d = (xp.to_float((quad >> shift) & 255) for shift in (0, 8, 16, 24))
            first_row, second_row = a + (b - a) * x_weight, c + (d - c) * x_weight
            coefficients.append(first_row + (second_row - first_row) * y_weight)
        return coefficients


def build_texture(faces: np.ndarray, wraps: bool, base_level: int = 0) -> Texture:
    """Generates and packs a mipmap chain.

    Args:
      faces: uint8 [faces, height, width, 3].
      wraps: Whether coordinates repeat. Otherwise they are clamped to the edge.
      base_level: The finest mipmap level to keep, which becomes level 0.
    """
    levels = [faces]
    while max(levels[-1].shape[1:3]) > 1:
        levels.append(np.rint(_downsample_axis(_downsample_axis(levels[-1], 1), 2)))
    levels = levels[min(base_level, len(levels) - 1) :]
    origin, basis = _fit_color_basis(levels[0])
    inverse_basis = np.linalg.pinv(basis)
    border = ((0, 0), (1, 1), (1, 1), (0, 0))
    quads = []
    for level in levels:
        texels = np.rint((level - origin) @ inverse_basis).clip(0, 255).astype(np.uint8)
        padded = np.pad(texels, border, "wrap") if wraps else np.pad(texels, border, "edge")
        corners = np.stack(
            [padded[:, :-1, :-1], padded[:, :-1, 1:], padded[:, 1:, :-1], padded[:, 1:, 1:]], -1
        )
        quads.append(np.ascontiguousarray(corners).view("<i4").reshape(-1, len(basis)).T)
    return Texture(
        texel_quads=np.concatenate(quads, 1),
        level_offsets=np.cumsum([0] + [level.shape[1] for level in quads[:-1]], dtype=np.int32),
        color_origin=origin,
        color_basis=basis,
        width=levels[0].shape[2],
        height=levels[0].shape[1],
        wraps=wraps,
    )


def _downsample_axis(image: np.ndarray, axis: int) -> np.ndarray:
    """Halves one axis by linear interpolation, as OpenGL drivers do to generate mipmaps."""
    size = image.shape[axis]
    image = np.moveaxis(image, axis, 0)
    if size % 2 == 0:
        image = np.add(image[::2], image[1::2], dtype=np.float32) * 0.5
    elif size > 1:
        position = (np.arange(size // 2) + 0.5) * size / (size // 2) - 0.5
        index, weight = position.astype(int), (position % 1).astype(np.float32)[:, None, None, None]
        image = image[index] * (1 - weight) + image[index + 1] * weight
    return np.moveaxis(image, 0, axis)


def _fit_color_basis(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns an origin [3] and a basis [K, 3] that span the colors of `image`.

    Checkerboards and star fields interpolate two colors. With K = 1 they need one lookup.
    """
    texels = image.reshape(-1, 3).astype(np.float32)
    brightness = texels[:, 0] + texels[:, 1] + texels[:, 2]
    darkest, brightest = texels[brightness.argmin()], texels[brightness.argmax()]
    weight = (brightness - darkest.sum()) / np.maximum(brightest.sum() - darkest.sum(), 1)
    if np.abs(darkest + weight[:, None] * (brightest - darkest) - texels).max() <= 1:
        return darkest, (brightest - darkest)[None] / 255
    return np.zeros(3, np.float32), np.eye(3, dtype=np.float32)
