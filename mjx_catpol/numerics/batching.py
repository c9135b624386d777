"""Transformations that merge, split and stack the batch axis of pytrees."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np


def make_unbatched_fn[Output](batched_fn: Callable[..., Output]) -> Callable[..., Output]:
    """Wraps a batched function as a per-example function with a custom `vmap` rule.

    Args:
      batched_fn: Takes and returns pytrees whose leaves have a leading batch axis.

    Returns:
      A function of one example. Under any nesting of `vmap`, it calls `batched_fn` with all the
      mapped axes merged into one batch axis.
    """
    mergeable_fn = jax.custom_batching.custom_vmap(batched_fn)

    @mergeable_fn.def_vmap
    def apply_merged(axis_size: int, in_batched: Sequence[Any], *args: Any) -> tuple[Output, Any]:
        def merge_axes(x: jax.Array, is_batched: bool) -> jax.Array:
            x = x if is_batched else jnp.broadcast_to(x, (axis_size, *x.shape))
            return x.reshape(axis_size * x.shape[1], *x.shape[2:])

        def split_axes(x: jax.Array) -> jax.Array:
            return x.reshape(axis_size, len(x) // axis_size, *x.shape[1:])

        output = mergeable_fn(*jax.tree.map(merge_axes, args, tuple(in_batched)))
        return jax.tree.map(split_axes, output), jax.tree.map(lambda _: True, output)

    def apply_unbatched(*args: Any) -> Output:
        output = mergeable_fn(*jax.tree.map(lambda x: x[None], args))
        return jax.tree.map(lambda x: x[0], output)

    return apply_unbatched


def map_in_blocks[Input, Output](
    batched_fn: Callable[[Input], Output], batch: Input, max_block_size: int, multiple: int = 1
) -> Output:
    """Computes `batched_fn(batch)` sequentially on equal blocks, which bounds temporary memory.

    Args:
      batched_fn: Maps a block to one output per example, treating examples independently.
      batch: A pytree whose leaves share a leading batch axis. The last block is padded with copies
        of the last example.
      max_block_size: The maximum block size before rounding to `multiple`; 0 is treated as 1.
      multiple: If there are several blocks, their size is rounded up to a multiple of this.

    Returns:
      The concatenated outputs, without the padding.
    """
    batch_size = len(jax.tree.leaves(batch)[0])
    chex.assert_tree_shape_prefix(batch, (batch_size,))
    block_count = math.ceil(batch_size / max(max_block_size, 1))
    block_size = batch_size
    if block_count > 1:
        block_size = multiple * math.ceil(batch_size / block_count / multiple)

    def split_into_blocks(x: jax.Array) -> jax.Array:
        padding = [(0, block_count * block_size - batch_size)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding, "edge").reshape(block_count, block_size, *x.shape[1:])

    outputs = jax.lax.map(batched_fn, jax.tree.map(split_into_blocks, batch))
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[:batch_size], outputs)


def stack_trees[T](trees: Sequence[T]) -> T:
    """Stacks pytrees of equal structure along a new leading axis, on the host."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)
