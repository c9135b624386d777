"""Tests the counting sort of tiles."""

import jax
import numpy as np

from mjx_catpol.render.raycast.scheduling import sort_tiles_by_cost


def test_sort_tiles_by_cost_is_stable_and_omits_zero_cost():
    cost = np.random.default_rng(0).integers(7, size=100, dtype=np.int32)  # One cost per bucket.
    order, count = jax.device_get(jax.jit(sort_tiles_by_cost, static_argnums=1)(cost, 5))
    assert count == np.count_nonzero(cost)
    np.testing.assert_array_equal(order[:count], np.argsort(-cost, kind="stable")[:count])
    np.testing.assert_array_equal(order[count:], np.full(105 - count, 100))
