"""Muon on square blocks: one batched orthogonalization updates every matrix of a network."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import DTypeLike

_MOMENTUM = 0.9
_UPDATE_RMS = 0.2  # Adam's typical value, so that learning rates are comparable.
_WEIGHT_DECAY = 0.05  # Under normalization, growing weights would slow learning down.
_VECTOR_UPDATE_SCALE = 0.5
_NEWTON_SCHULZ_STEPS = 5
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)  # Jordan et al., 2024.


class PackedParams(NamedTuple):
    """A network's parameters, or their gradients, in two arrays.

    Attributes:
      blocks: [K, S, S], every kernel, padded with zeros and cut into blocks.
      vector: All other parameters, such as biases.
    """

    blocks: Any
    vector: Any


def apply_to_packed(
    inner: optax.GradientTransformation, block_size: int
) -> optax.GradientTransformation:
    """Returns `inner` applied to `PackedParams`, as `optax.flatten` does to one vector."""

    def init(params: optax.Params) -> optax.OptState:
        return inner.init(_pack_params(params, block_size))

    def update(grads: Any, state: optax.OptState, params: Any = None) -> tuple[Any, optax.OptState]:
        packed_grads, packed_params = (_pack_params(x, block_size) for x in (grads, params))
        packed, state = inner.update(packed_grads, state, packed_params)
        return _unpack_params(PackedParams(*packed), template=grads), state

    return optax.GradientTransformation(init, update)


def scale_by_block_muon(dtype: DTypeLike) -> optax.GradientTransformation:
    """Returns Muon's direction for `PackedParams.blocks`, and Adam's for `PackedParams.vector`.

    Args:
      dtype: The dtype of the orthogonalization.
    """
    muon = optax.chain(
        optax.trace(_MOMENTUM, nesterov=True),
        optax.stateless_with_tree_map(lambda blocks, _: _orthogonalize_blocks(blocks, dtype)),
        optax.add_decayed_weights(_WEIGHT_DECAY),
    )
    adam = optax.chain(optax.scale_by_adam(b2=0.99, eps=1e-12), optax.scale(_VECTOR_UPDATE_SCALE))
    return optax.partition({"muon": muon, "adam": adam}, PackedParams("muon", "adam"))


def _orthogonalize_blocks(blocks: Array, dtype: DTypeLike) -> Array:
    """Moves each block's singular values to about 1, and scales its entries to `_UPDATE_RMS`."""
    size = blocks.shape[-1]
    squared_norm = jnp.square(blocks).sum((1, 2), keepdims=True)
    x = (blocks * jax.lax.rsqrt(squared_norm + 1e-30)).astype(dtype)
    constant, linear, quadratic = _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        polynomial = constant * np.eye(size, dtype=np.float32) + linear * gram.astype(jnp.float32)
        polynomial += quadratic * (gram @ gram).astype(jnp.float32)
        x = polynomial.astype(dtype) @ x
    return _UPDATE_RMS * math.sqrt(size) * x.astype(jnp.float32)


def _pack_params(tree: Any, block_size: int) -> PackedParams:
    kernels, others = _partition_leaves(tree)
    blocks = []
    for kernel in kernels:
        matrix = kernel.reshape(-1, kernel.shape[-1])
        matrix = jnp.pad(matrix, [(0, -size % block_size) for size in matrix.shape])
        grid = matrix.reshape(len(matrix) // block_size, block_size, -1, block_size)
        blocks.append(grid.swapaxes(1, 2).reshape(-1, block_size, block_size))
    return PackedParams(blocks=jnp.concatenate(blocks), vector=ravel_pytree(others)[0])


def _unpack_params(packed: PackedParams, template: Any) -> Any:
    """Inverts `_pack_params`, for a tree with the structure and shapes of `template`."""
    kernels, others = _partition_leaves(template)
    block_size, start, unpacked_kernels = packed.blocks.shape[-1], 0, []
    for kernel in kernels:
        height, width = kernel.size // kernel.shape[-1], kernel.shape[-1]
        row_count, column_count = math.ceil(height / block_size), math.ceil(width / block_size)
        blocks = packed.blocks[start : start + row_count * column_count]
        start += len(blocks)
        grid = blocks.reshape(row_count, column_count, block_size, block_size).swapaxes(1, 2)
        matrix = grid.reshape(row_count * block_size, -1)[:height, :width]
        unpacked_kernels.append(matrix.reshape(kernel.shape))
    unravel = ravel_pytree(others)[1]
    leaves = {True: iter(unpacked_kernels), False: iter(unravel(packed.vector))}
    return jax.tree.map_with_path(lambda path, _: next(leaves[_is_kernel(path)]), template)


def _partition_leaves(tree: Any) -> tuple[list[Array], list[Array]]:
    """Returns the kernels of dense and convolutional layers, and all other leaves."""
    leaves = jax.tree.leaves_with_path(tree)
    return (
        [leaf for path, leaf in leaves if _is_kernel(path)],
        [leaf for path, leaf in leaves if not _is_kernel(path)],
    )


def _is_kernel(path: jax.tree_util.KeyPath) -> bool:
    return path[-1] == jax.tree_util.DictKey("kernel")
