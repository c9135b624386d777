"""Keeps the frames of replay on the device, so that each is rendered once.

The cache changes no result, and checkpoints omit it: it is a function of the replay's records.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from mjx_catpol.train.replay import ReplayState


def make_empty_cache(replay: ReplayState, frame: jax.ShapeDtypeStruct) -> Array:
    """Returns zeros [B, capacity, frame size]. Flat frames make each gather one contiguous copy."""
    return jnp.zeros((*replay.rows.first.shape, frame.size), frame.dtype)


def write_frames(cache: Array, frames: Array, row_index: Array) -> Array:
    """Returns `cache` with `frames` [B, ...] stored at the row `row_index` [] of each buffer."""
    flat_frames = frames.reshape(len(frames), -1)
    return jax.lax.dynamic_update_index_in_dim(cache, flat_frames, row_index, axis=1)


def fill_cache(cache: Array, replay: ReplayState, render: Callable[[Array], Array]) -> Array:
    """Returns `cache` with every valid row rendered by `render`, from records [B, record_size]."""

    def render_row(row_index: Array, cache: Array) -> Array:
        return write_frames(cache, render(replay.rows.record[:, row_index]), row_index)

    return jax.lax.fori_loop(0, replay.size, render_row, cache)
