"""Runs the ray caster as three GPU kernels, with a thread for each solid, tile and pixel.

Each thread calls a stage of `RayCaster` on arrays of one element. Loops and branches over a
tile's solids and shadows thus become those of one thread, so tiles need not be sorted.
"""

import functools
from collections.abc import Callable

import jax
import numpy as np

from mjx_catpol.compiler import Target, compile_kernel, fold_zeros
from mjx_catpol.numerics import arrays as xp
from mjx_catpol.numerics.arrays import Array
from mjx_catpol.render.raycast import color
from mjx_catpol.render.raycast.packing import TableLayout
from mjx_catpol.render.raycast.pipeline import Frames, RayCaster, TileMasks
from mjx_catpol.render.raycast.viewport import TILE_SIZE, Viewport
from mjx_catpol.render.scene.view import SceneInputs

_INDEX_ZERO = np.zeros(1, np.int32)


def build_kernels(ray_caster: RayCaster, target: Target) -> Callable[[SceneInputs], jax.Array]:
    """Returns a function from one frame's inputs to uint8 [height, width, 3], top row first.

    Under `jax.vmap`, it launches each kernel once for the entire batch. The kernels are compiled
    when the function is first lowered, and are not verified.
    """
    scene, viewport, threads = ray_caster.scene, ray_caster.viewport, _Threads(ray_caster)

    def compile_thread(
        function: Callable[..., jax.Array], grid_shape: tuple[int, ...], fast_math: bool = True
    ) -> Callable[..., jax.Array]:
        return compile_kernel(
            fold_zeros()(function),
            name=function.__name__,
            target=target,
            grid_shape=grid_shape,
            fast_math=fast_math,
            is_checked=False,  # Random inputs are not scenes, so `verification` checks the chain.
        )

    # A nearly taut tendon needs accurate logarithms near 1.
    transform_solids = compile_thread(threads.transform_solid, (scene.row_count,), fast_math=False)
    cull_tiles = compile_thread(threads.cull_tile, (viewport.tile_count,))
    shade_pixels = compile_thread(threads.shade_pixel, (viewport.height, viewport.width))

    def render_frame(inputs: SceneInputs) -> jax.Array:
        geometry_table = transform_solids(inputs)
        return shade_pixels(geometry_table, cull_tiles(geometry_table))

    return render_frame


class _Threads:
    """The function of one thread of each kernel. Its first argument is its index in the grid."""

    def __init__(self, ray_caster: RayCaster) -> None:
        self._ray_caster = ray_caster
        self._static_layers = jax.tree.map(
            functools.partial(_convert_to_pixel_columns, ray_caster.viewport),
            ray_caster.static_layers,
        )
        inputs = ray_caster.scene.get_default_inputs()
        self._geometry_layout = TableLayout(ray_caster.transform_solids, inputs)
        geometry_table = self._geometry_layout.get_table_type(ray_caster.scene.row_count)
        self._mask_layout = TableLayout(self._compute_masks, np.int32(0), geometry_table)

    def transform_solid(self, index: tuple[jax.Array], inputs: SceneInputs) -> jax.Array:
        """Returns one row of the geometry table."""
        inputs = jax.tree.map(lambda x: x[None], inputs)
        geometry = self._ray_caster.transform_solids(inputs, row=index[0][None])
        return self._geometry_layout.pack_row(geometry)

    def cull_tile(self, index: tuple[jax.Array], geometry_table: jax.Array) -> jax.Array:
        """Returns one row of the mask table."""
        return self._mask_layout.pack_row(self._compute_masks(index[0], geometry_table))

    def shade_pixel(
        self, index: tuple[jax.Array, jax.Array], geometry_table: jax.Array, mask_table: jax.Array
    ) -> jax.Array:
        """Returns the uint8 RGB of one pixel."""
        viewport, (row_from_top, column) = self._ray_caster.viewport, index
        row = viewport.height - 1 - row_from_top
        tile_index = viewport.get_tile_index(row, column)[None]
        masks = self._mask_layout.unpack_table(xp.take_rows(mask_table, tile_index))
        pixel_index = (row_from_top * viewport.width + column)[None]

        def shade_dirty_pixel(_: Array) -> Array:
            packed_color, _ = self._ray_caster.shade_pixels(
                self._unpack_frames(geometry_table),
                frame_index=_INDEX_ZERO,
                rays=viewport.generate_rays(_INDEX_ZERO, row[None, None], column[None, None]),
                masks=masks,
                static_layers=xp.take_columns(self._static_layers, pixel_index),
            )
            return packed_color

        static_color = xp.take_columns(self._static_layers.image, pixel_index)
        packed_color = xp.apply_if(masks.cost[0] > 0, shade_dirty_pixel, static_color)
        return color.unpack_bytes(packed_color[0, 0])

    def _compute_masks(self, tile_index: jax.Array, geometry_table: jax.Array) -> TileMasks:
        return self._ray_caster.cull_tiles(self._unpack_frames(geometry_table), tile_index[None])

    def _unpack_frames(self, geometry_table: jax.Array) -> Frames:
        return self._ray_caster.list_solids(self._geometry_layout.unpack_table(geometry_table))


def _convert_to_pixel_columns(viewport: Viewport, layer: np.ndarray) -> np.ndarray:
    """Converts [..., P, T] to [..., 1, height width], and [T] to [height width]."""
    if layer.ndim == 1:
        return viewport.arrange_pixels(np.tile(layer, (TILE_SIZE**2, 1))).ravel()
    return viewport.arrange_pixels(layer).reshape(*layer.shape[:-2], 1, -1)
