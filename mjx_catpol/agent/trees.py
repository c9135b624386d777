"""Operations on the leading axes and the device axis of pytrees."""

import jax
from jax.flatten_util import ravel_pytree


def merge_leading_axes[T](tree: T) -> T:
    """Reshapes every leaf from [X, Y, ...] to [X * Y, ...]."""
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), tree)


def swap_leading_axes[T](tree: T) -> T:
    """Transposes every leaf from [X, Y, ...] to [Y, X, ...]."""
    return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)


def average_over_devices[T](tree: T, axis_name: str | None) -> T:
    """Returns the mean of `tree` over the mesh axis `axis_name`, or `tree` if that is None."""
    if axis_name is None or jax.lax.axis_size(axis_name) == 1:
        return tree
    vector, unravel = ravel_pytree(tree)  # One all-reduce instead of one per leaf.
    return unravel(jax.lax.pmean(vector, axis_name))
