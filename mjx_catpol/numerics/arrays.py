"""Array functions that dispatch to NumPy for constants and to JAX for traced values.

Code written with them is partially evaluated: subexpressions of constants run once, on the host,
and only the remainder enters the compiled program. Import this module as `xp`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Layout, with_layout_constraint
from jax.typing import ArrayLike

Array = Any  # A Python scalar, a NumPy array or a JAX array.

_NARROW_DTYPES = {"float64": np.float32, "int64": np.int32}


def is_traced(tree: object) -> bool:
    """Returns whether any leaf of `tree` is a JAX array or tracer."""
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree))


def narrow_dtype(x: Array) -> Array:
    """Casts a 64-bit constant to 32 bits, so that it promotes nothing under `jax_enable_x64`."""
    if is_traced(x):
        return x
    x = np.asarray(x)
    return x.astype(_NARROW_DTYPES.get(x.dtype.name, x.dtype), copy=False)[()]


def _make_dispatcher(name: str) -> Callable[..., Array]:
    """Returns a function that calls `jnp.<name>` on traced arguments and `np.<name>` otherwise."""

    def dispatch_call(*args: Array) -> Array:
        if is_traced(args):
            return getattr(jnp, name)(*args)
        return narrow_dtype(getattr(np, name)(*args))

    return dispatch_call


bitwise_count = _make_dispatcher("bitwise_count")
broadcast_to = _make_dispatcher("broadcast_to")
concatenate = _make_dispatcher("concatenate")
exp = _make_dispatcher("exp")
floor = _make_dispatcher("floor")
log = _make_dispatcher("log")
sinh = _make_dispatcher("sinh")
sqrt = _make_dispatcher("sqrt")
stack = _make_dispatcher("stack")
where = _make_dispatcher("where")


# Not propagating NaN makes `minimum` and `maximum` one CPU instruction each instead of four.
def minimum(x: Array, bound: Array) -> Array:
    """Returns the elementwise minimum, or `bound` where `x` is NaN."""
    return where(x < bound, x, bound)


def maximum(x: Array, bound: Array) -> Array:
    """Returns the elementwise maximum, or `bound` where `x` is NaN."""
    return where(x > bound, x, bound)


def clip(x: Array, low: Array, high: Array) -> Array:
    """Returns `x` clamped to [low, high], or `low` where `x` is NaN."""
    return minimum(maximum(x, low), high)


def rsqrt(x: Array) -> Array:
    """Returns 1 / sqrt(x)."""
    return jax.lax.rsqrt(x) if is_traced(x) else 1 / sqrt(x)


def power(x: Array, exponent: Array) -> Array:
    """Returns max(x, 0) ** exponent, by multiplication if `exponent` is a constant integer."""
    if not is_traced(exponent) and np.ndim(exponent) == 0 and exponent == int(exponent):
        return maximum(x, 0.0) ** int(exponent)
    return exp(exponent * log(maximum(x, 1e-30)))


def to_int(x: Array) -> Array:
    """Casts to int32, truncating toward zero."""
    return x.astype(np.int32)


def round_to_int(x: Array) -> Array:
    """Rounds float32 values in [0, 2^22] to the nearest int32, with ties to even."""
    # Adding 2^23 leaves the integer in the mantissa, which is faster than a conversion.
    return (x + np.float32(2**23)).view(np.int32) & (2**23 - 1)


def to_float(x: Array) -> Array:
    """Casts to float32."""
    return x.astype(np.float32)


def sum_leading_axis(x: Array) -> Array:
    """Sums over a short leading axis, unrolled so that XLA fuses it as elementwise arithmetic."""
    return sum((x[i] for i in range(1, len(x))), x[0])


@jax.jit
def _apply_cpu_barrier(x: jax.Array) -> jax.Array:
    return jax.lax.platform_dependent(x, cpu=jax.lax.optimization_barrier, default=lambda x: x)


def apply_fusion_barrier[T](tree: T) -> T:
    """Materializes the traced leaves on a CPU, where XLA would recompute them in each consumer."""
    return jax.tree.map(lambda x: _apply_cpu_barrier(x) if is_traced(x) else x, tree)


def take_last_axis(table: Array, index: Array) -> Array:
    """Returns `table[..., index]`, with out-of-range indices clipped."""
    if is_traced((table, index)):
        return jnp.take(table, index, axis=-1, mode="clip")
    return np.take(table, index, axis=-1, mode="clip")


@jax.jit
def _constrain_cpu_layout(x: jax.Array) -> jax.Array:
    """Forces row-major order. XLA keeps a gather's result transposed, which does not vectorize."""
    row_major = Layout(major_to_minor=tuple(range(x.ndim)))
    return jax.lax.platform_dependent(
        x, cpu=lambda x: with_layout_constraint(x, row_major), default=lambda x: x
    )


def take_columns[T](tree: T, index: Array) -> T:
    """Applies `take_last_axis` to each non-scalar leaf, and materializes the result."""

    def take_leaf(leaf: Array) -> Array:
        columns = take_last_axis(leaf, index) if np.ndim(leaf) else leaf
        return _constrain_cpu_layout(columns) if is_traced(columns) else columns

    return apply_fusion_barrier(jax.tree.map(take_leaf, tree))


def take_rows[T](tree: T, index: Array) -> T:
    """Indexes the first axis of each non-scalar leaf."""
    to_indexable = jnp.asarray if is_traced(index) else lambda x: x
    return jax.tree.map(lambda x: to_indexable(x)[index] if np.ndim(x) else x, tree)


def ravel_leaves[T](tree: T) -> T:
    """Flattens each non-scalar leaf."""
    return jax.tree.map(lambda x: x.ravel() if np.ndim(x) else x, tree)


def select_tree[T](condition: Array, on_true: T, on_false: T) -> T:
    """Applies `where` to each pair of leaves, except those that are the same object."""
    return jax.tree.map(lambda a, b: a if a is b else where(condition, a, b), on_true, on_false)


def mark_varying[T](tree: T, reference: Array) -> T:
    """Makes each leaf vary over the same `shard_map` axes as `reference`, keeping its value.

    A loop's initial carry must already vary over every mesh axis that its updates vary over.
    """
    zero = to_int(reference.ravel()[0]) * 0
    return jax.tree.map(lambda x: x + zero.astype(x.dtype), tree)


def make_varying_zeros(shape: tuple[int, ...], reference: Array) -> Array:
    """Returns int32 zeros that vary over the same `shard_map` axes as `reference`."""
    return broadcast_to(mark_varying(np.int32(0), reference), shape)


def while_loop[T](cond_fn: Callable[[T], Array], body_fn: Callable[[T], T], carry: T) -> T:
    """Runs `jax.lax.while_loop` if `carry` is traced, and a Python loop otherwise."""
    if is_traced(carry):
        return jax.lax.while_loop(cond_fn, body_fn, carry)
    while cond_fn(carry):
        carry = body_fn(carry)
    return carry


def fori_loop[T](count: int, body_fn: Callable[[Array, T], T], carry: T) -> T:
    """Runs `jax.lax.fori_loop` over [0, count) if `carry` is traced, else a Python loop."""
    if count and is_traced(carry):
        return jax.lax.fori_loop(np.int32(0), np.int32(count), body_fn, carry)
    for i in range(count):
        carry = body_fn(np.int32(i), carry)
    return carry


def apply_if[T](condition: ArrayLike, update_fn: Callable[[T], T], operand: T) -> T:
    """Returns `update_fn(operand)` if the scalar `condition` is true, and `operand` otherwise."""
    if is_traced(condition):
        return jax.lax.cond(condition, update_fn, lambda x: x, operand)
    return update_fn(operand) if condition else operand
