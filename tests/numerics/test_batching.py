"""Tests the transformations of the batch axis."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mjx_catpol.numerics.batching import make_unbatched_fn, map_in_blocks, stack_trees


def add_batch_size(x, y):
    return x + y + len(x)


def test_make_unbatched_fn_without_vmap_passes_one_example():
    actual = jax.jit(make_unbatched_fn(add_batch_size))(np.arange(3), np.arange(3))
    np.testing.assert_array_equal(actual, [1, 3, 5])


def test_make_unbatched_fn_merges_nested_vmap_axes():
    x, y = np.arange(6).reshape(2, 3), np.array([10, 20, 30])
    nested_fn = jax.vmap(jax.vmap(make_unbatched_fn(add_batch_size)), in_axes=(0, None))
    np.testing.assert_array_equal(jax.jit(nested_fn)(x, y), x + y + 6)


@pytest.mark.parametrize(
    ("max_block_size", "multiple", "expected_block_size"),
    [(100, 4, 10), (5, 1, 5), (9, 1, 5), (4, 1, 4), (5, 4, 8), (0, 1, 1)],
)
def test_map_in_blocks_uses_equal_blocks(max_block_size, multiple, expected_block_size):
    def process_block(block):
        return 2 * block["x"], jnp.full(len(block["x"]), len(block["x"]))

    batch = {"x": np.arange(20).reshape(10, 2)}
    map_fn = jax.jit(lambda batch: map_in_blocks(process_block, batch, max_block_size, multiple))
    doubled, block_sizes = map_fn(batch)
    np.testing.assert_array_equal(doubled, 2 * batch["x"])
    np.testing.assert_array_equal(block_sizes, np.full(10, expected_block_size))


def test_map_in_blocks_rejects_unequal_batch_sizes():
    with pytest.raises(AssertionError, match="prefix"):
        map_in_blocks(lambda block: block, (np.zeros(4), np.zeros(3)), 2)


def test_stack_trees_adds_leading_axis():
    stacked = stack_trees([{"x": np.array([1, 2]), "y": 3}, {"x": np.array([4, 5]), "y": 6}])
    np.testing.assert_array_equal(stacked["x"], [[1, 2], [4, 5]])
    np.testing.assert_array_equal(stacked["y"], [3, 6])
