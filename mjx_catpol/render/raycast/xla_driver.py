"""Runs the ray caster as XLA operations: culls a batch, then shades its tiles in sorted chunks."""

import jax
import jax.numpy as jnp
import numpy as np

from mjx_catpol.numerics import arrays as xp
from mjx_catpol.numerics.arrays import Array
from mjx_catpol.render.raycast import color
from mjx_catpol.render.raycast.pipeline import RayCaster
from mjx_catpol.render.raycast.scheduling import sort_tiles_by_cost
from mjx_catpol.render.raycast.viewport import TILE_SIZE
from mjx_catpol.render.scene.view import SceneInputs


def render_in_chunks(ray_caster: RayCaster, inputs: SceneInputs, chunk_size: int) -> jax.Array:
    """Renders a batch of frames.

    Args:
      ray_caster: The scene and its stages.
      inputs: [B] the frames.
      chunk_size: C, the maximum number of tiles that are shaded together.

    Returns:
      uint8 [B, height, width, 3], top row first, padded at the top and right to full tiles.
    """
    viewport = ray_caster.viewport
    frame_count, tile_count = len(inputs.xpos), viewport.tile_count
    row_count, column_count = viewport.grid_shape
    chunk_size = min(chunk_size, frame_count * tile_count)
    frames = ray_caster.list_solids(ray_caster.transform_solids(inputs))
    masks = ray_caster.cull_tiles(frames, viewport.tile_indices)
    order, dirty_count = sort_tiles_by_cost(masks.cost, padding=chunk_size)

    def render_chunk(chunk_index: jax.Array, images: jax.Array) -> jax.Array:
        flat_index = jax.lax.dynamic_slice_in_dim(order, chunk_index * chunk_size, chunk_size)
        pixels, _ = ray_caster.shade_tiles(frames, masks, flat_index)
        frame_index, tile_index = divmod(flat_index, tile_count)
        row, column = row_count - 1 - tile_index // column_count, tile_index % column_count
        tiles = _unpack_tiles(xp.apply_fusion_barrier(pixels))
        return images.at[frame_index, row, :, column].set(tiles, mode="drop")

    tiles = _unpack_tiles(ray_caster.static_layers.image)
    image = tiles.reshape(row_count, column_count, TILE_SIZE, -1)[::-1].swapaxes(1, 2)
    images = xp.mark_varying(jnp.broadcast_to(image, (frame_count, *image.shape)), dirty_count)
    chunk_count = -(-dirty_count // chunk_size)
    images = jax.lax.fori_loop(np.int32(0), chunk_count, render_chunk, images)
    return images.reshape(frame_count, row_count * TILE_SIZE, column_count * TILE_SIZE, 3)


def _unpack_tiles(pixels: Array) -> Array:
    """Converts packed colors [P, C] to uint8 [C, TILE_SIZE, 3 TILE_SIZE], top row first."""
    return color.unpack_bytes(pixels.T).reshape(-1, TILE_SIZE, 3 * TILE_SIZE)[:, ::-1]
