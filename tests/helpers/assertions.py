"""Assertions that several test packages share."""

import chex
import jax


def assert_trees_equal(actual, expected):
    """Asserts that two pytrees are equal bit for bit, on whichever devices they are."""
    chex.assert_trees_all_equal(jax.device_get(actual), jax.device_get(expected))
