"""Small dense linear algebra, unrolled into elementwise arithmetic.

Batched LAPACK calls are slower at these sizes, and can deadlock XLA's CPU thread pool.
Axes: V is the vector dimension and B the batch of environments.
"""

import chex
import jax
import jax.numpy as jnp


def multiply_matrix_vector(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    """Returns the product [..., B] of `matrix` [..., V, B] and `vector` [V, B]."""
    chex.assert_axis_dimension(matrix, -2, len(vector))
    terms = (matrix[..., i, :] * vector[i] for i in range(1, len(vector)))
    return sum(terms, matrix[..., 0, :] * vector[0])


def sum_per_env(values: jax.Array) -> jax.Array:
    """Returns the sum [B] of `values` [..., B] over all axes but the last."""
    batch_size = values.shape[-1]
    return sum(values.reshape(-1, batch_size), jnp.zeros(batch_size, values.dtype))


def solve_cholesky(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    """Solves `matrix @ x = vector` by Cholesky factorization.

    Args:
      matrix: [V, V], symmetric positive definite. Only the lower triangle is read.
      vector: [V], the right-hand side.

    Returns:
      The solution x, [V].
    """
    chex.assert_shape(matrix, (len(vector), len(vector)))
    # With `vector` as an extra row, the factorization also performs the forward substitution.
    augmented = jnp.concatenate([matrix, vector[None]])
    columns: list[jax.Array] = []  # The factor's columns, below the diagonal.
    inverse_diagonal = []
    for j in range(len(vector)):
        column = augmented[j:, j]
        for k, previous_column in enumerate(columns):
            tail = jax.lax.slice_in_dim(previous_column, j - k - 1, None)
            column -= tail * tail[0]
        # Rounding must not make a small pivot negative.
        pivot = jnp.maximum(column[0], jnp.finfo(vector.dtype).eps * matrix[j, j])
        inverse_diagonal.append(jax.lax.rsqrt(pivot))
        columns.append(column[1:] * inverse_diagonal[-1])
    solution = jnp.zeros(0, vector.dtype)
    for column, scale in zip(reversed(columns), reversed(inverse_diagonal), strict=True):
        # Adding the most recently solved unknown last shortens the dependency chain.
        unknown = (column[-1] - (column[:-1] * solution)[::-1].sum()) * scale
        solution = jnp.concatenate([unknown[None], solution])
    return solution
