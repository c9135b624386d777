"""Orders tiles by cost. The tiles of a chunk run in lockstep, so their costs should be similar."""

import jax
import jax.numpy as jnp
import numpy as np

from mjx_catpol.numerics import arrays as xp
from mjx_catpol.numerics.arrays import Array
from mjx_catpol.render.raycast.bitset import WORD_SIZE

_BUCKET_THRESHOLDS = (1, 2, 3, 4, 5, 6, 7, 9, 11, 13, 17, 25)  # The minimum cost of each bucket.


def sort_tiles_by_cost(cost: jax.Array, padding: int) -> tuple[jax.Array, jax.Array]:
    """Sorts the tiles with a positive cost into buckets of descending cost.

    This is a stable counting sort on bitsets. On a CPU, XLA's sort takes longer than the shading.

    Args:
      cost: [N] non-negative integers.
      padding: The number of extra entries in the output.

    Returns:
      The sorted indices [N + padding], padded with the out-of-range index N, and the number of
      tiles with a positive cost.
    """
    tile_count, bucket_count = len(cost), len(_BUCKET_THRESHOLDS)
    cost = jnp.pad(cost, (0, -tile_count % WORD_SIZE))
    threshold_count: Array = sum(xp.to_int(cost >= threshold) for threshold in _BUCKET_THRESHOLDS)
    # Bucket 0 has the highest cost. Tiles with zero cost get the index `bucket_count`.
    bucket = xp.apply_fusion_barrier(bucket_count - threshold_count).reshape(-1, WORD_SIZE)

    # One membership word for each bucket and each group of 32 tiles.
    bit = np.uint32(1) << np.arange(WORD_SIZE, dtype=np.uint32)
    is_member = bucket == np.arange(bucket_count, dtype=np.int32)[:, None, None]
    words = jnp.where(is_member, bit, np.uint32(0)).sum(-1, dtype=np.uint32).ravel()
    word_counts = xp.to_int(jax.lax.population_count(words))
    word_ends = jnp.cumsum(word_counts, dtype=np.int32)

    word_index = bucket * len(bucket) + jnp.arange(len(bucket), dtype=np.int32)[:, None]
    rank = xp.to_int(jax.lax.population_count(xp.take_last_axis(words, word_index) & (bit - 1)))
    destination = jnp.where(
        bucket < bucket_count,
        xp.take_last_axis(word_ends - word_counts, word_index) + rank,
        tile_count + padding,
    )
    order = jnp.full(tile_count + padding, tile_count, np.int32)
    indices = jnp.arange(destination.size, dtype=np.int32)
    return order.at[destination.ravel()].set(indices, mode="drop"), word_ends[-1]
