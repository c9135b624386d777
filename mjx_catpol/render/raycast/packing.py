"""The table that passes a pytree between kernels: a row per thread, and a column per leaf."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from mjx_catpol.numerics import arrays as xp


class TableLayout[T]:
    """The columns of a pytree's traced leaves, which have one dtype. Constants are not stored."""

    def __init__(self, function: Callable[..., T], *args: Any) -> None:
        """Traces `function(*args)`, each of whose traced leaves has one element, or one per row."""

        self._treedef: Any

        def record_leaves(*args: Any) -> None:
            leaves, self._treedef = jax.tree.flatten(function(*args))
            self._leaves = [jax.typeof(x) if xp.is_traced(x) else x for x in leaves]
            self._stored_indices = [i for i, x in enumerate(leaves) if xp.is_traced(x)]

        jax.eval_shape(record_leaves, *args)

    def get_table_type(self, row_count: int) -> jax.ShapeDtypeStruct:
        """Returns the shape and dtype of a table with `row_count` rows."""
        dtype = self._leaves[self._stored_indices[0]].dtype
        return jax.ShapeDtypeStruct((row_count, len(self._stored_indices)), dtype)

    def pack_row(self, tree: T) -> jax.Array:
        """Returns the row [columns] of a pytree whose leaves have one element each."""
        leaves = jax.tree.leaves(tree)
        return jnp.stack([jnp.reshape(leaves[index], ()) for index in self._stored_indices])

    def unpack_table(self, table: jax.Array) -> T:
        """Returns the pytree of `table` [rows, columns], with the shapes of the traced result."""
        leaves = list(self._leaves)
        for column, index in enumerate(self._stored_indices):
            leaves[index] = table[: leaves[index].size, column].reshape(leaves[index].shape)
        return self._treedef.unflatten(leaves)
