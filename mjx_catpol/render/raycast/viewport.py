"""The image as a grid of square tiles, and the primary rays through its pixels and samples.

Rays start at the origin of camera space and have direction (x, y, -1), so a ray's parameter is its
depth. As in OpenGL, row 0 is the bottom row.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mjx_catpol.numerics import arrays as xp
from mjx_catpol.numerics.arrays import Array
from mjx_catpol.numerics.vectors import Vec3

TILE_SIZE = 4  # The side of a tile, in pixels.
_PIXEL_ROW, _PIXEL_COLUMN = np.divmod(np.arange(TILE_SIZE**2)[:, None], TILE_SIZE)  # [P, 1]
# The standard 4x multisampling pattern, in pixels from the pixel's center.
_SAMPLE_OFFSETS = np.array([[-1, -3], [3, -1], [-3, 1], [1, 3]], np.float32) / 8
# An upper bound on the x or y offset of a sample from its tile's center, in pixels.
_MAX_SAMPLE_OFFSET = TILE_SIZE / 2 - 0.12


@dataclass(frozen=True)
class Rays:
    """The directions of the primary rays of a chunk of tiles.

    Attributes:
      pixel: [P, C] through pixel centers, where OpenGL shades.
      sample: [S, P, C] through sample points, where OpenGL tests coverage and depth.
      quad: [P, C] through the first pixel of each 2x2 quad, where OpenGL takes derivatives.
      pixel_size: The side of a pixel at depth 1.
    """

    pixel: Vec3
    sample: Vec3
    quad: Vec3
    pixel_size: float

    def apply_if_covered[T](self, mask: Array, update_fn: Callable[[T], T], operand: T) -> T:
        """Returns `update_fn(operand)`, which the caller uses only where `mask` is true.

        For a single pixel, it returns `operand` if `mask` is all false. In a chunk of tiles that
        is too rare to be worth a branch.
        """
        return xp.apply_if(self.pixel.x.size > 1 or mask.any(), update_fn, operand)

    def compute_uv_derivatives(
        self, compute_uv: Callable[[Vec3], tuple[Array, Array]]
    ) -> list[tuple[Array, Array]]:
        """Returns the finite differences of `compute_uv(ray)` per pixel, along x and along y."""
        u, v = compute_uv(self.quad)
        steps = (Vec3(1, 0, 0), Vec3(0, 1, 0))
        neighbors = (compute_uv(self.quad + step * self.pixel_size) for step in steps)
        return [(next_u - u, next_v - v) for next_u, next_v in neighbors]


@dataclass(frozen=True)
class Viewport:
    """The resolution and projection of an image.

    Attributes:
      height: The image height, in pixels.
      width: The image width, in pixels.
      pixel_size: The side of a pixel at depth 1.
      is_multisampled: Whether a pixel has four samples instead of one.
    """

    height: int
    width: int
    pixel_size: float
    is_multisampled: bool

    @property
    def grid_shape(self) -> tuple[int, int]:
        """The rows and columns of tiles, which may extend past the top and right of the image."""
        return -(-self.height // TILE_SIZE), -(-self.width // TILE_SIZE)

    @property
    def tile_count(self) -> int:
        """T, the number of tiles in a frame."""
        return self.grid_shape[0] * self.grid_shape[1]

    @property
    def tile_indices(self) -> np.ndarray:
        """[T] the indices of all tiles, in row-major order."""
        return np.arange(self.tile_count, dtype=np.int32)

    def arrange_pixels(self, values: np.ndarray) -> np.ndarray:
        """Rearranges `values` [..., P, T] as images [..., height, width], top row first."""
        row, column = np.ogrid[self.height - 1 : -1 : -1, : self.width]
        pixel_index = row % TILE_SIZE * TILE_SIZE + column % TILE_SIZE
        return values[..., pixel_index, self.get_tile_index(row, column)]

    def get_tile_index(self, row: Array, column: Array) -> Array:
        """Returns the tile that contains the pixel at `row` and `column`."""
        return row // TILE_SIZE * self.grid_shape[1] + column // TILE_SIZE

    def compute_tile_margin(self, normal: Vec3) -> Array:
        """Bounds how much `ray.dot(normal)` differs between a tile's center and its samples."""
        return (abs(normal.x) + abs(normal.y)) * (self.pixel_size * _MAX_SAMPLE_OFFSET)

    def compute_ray(
        self, tile_index: Array, x_offset: Array = TILE_SIZE / 2, y_offset: Array = TILE_SIZE / 2
    ) -> Vec3:
        """Returns the ray at an offset in pixels from a tile's lower left (default: its center)."""
        row, column = divmod(tile_index, self.grid_shape[1])
        x, y = xp.apply_fusion_barrier(
            (xp.to_float(column * TILE_SIZE), xp.to_float(row * TILE_SIZE))
        )
        x = x + xp.narrow_dtype(x_offset - self.width / 2)
        y = y + xp.narrow_dtype(y_offset - self.height / 2)
        return Vec3(x * self.pixel_size, y * self.pixel_size, -1.0)

    def generate_rays(
        self, tile_index: Array, row: Array = _PIXEL_ROW, column: Array = _PIXEL_COLUMN
    ) -> Rays:
        """Returns the primary rays of P pixels in each of C tiles.

        Args:
          tile_index: [C] the tiles.
          row: [P, 1] pixels above each tile's lower left. The default covers the tile.
          column: [P, 1] pixels to the right of it.
        """
        offsets = _SAMPLE_OFFSETS if self.is_multisampled else np.zeros((1, 2), np.float32)
        sample_dx, sample_dy = offsets.T[:, :, None, None]
        x, y, quad_x, quad_y = (xp.to_float(i) + 0.5 for i in (column, row, column & ~1, row & ~1))
        return Rays(
            pixel=self.compute_ray(tile_index, x, y),
            sample=self.compute_ray(tile_index, x + sample_dx, y + sample_dy),
            quad=self.compute_ray(tile_index, quad_x, quad_y),
            pixel_size=self.pixel_size,
        )
