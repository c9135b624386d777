"""A function of one thread as a scalar graph, and the layout of its arguments and results.

All arguments of one dtype are packed into one buffer, and so are all results and all tables.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mjx_catpol.compiler.graph import Graph, Node, UnsupportedProgramError, flatten_values
from mjx_catpol.compiler.kernel.interpreter import KernelInterpreter
from mjx_catpol.compiler.operations import DType
from mjx_catpol.compiler.scalarize import get_dtype_name

_TILE_SHAPE = (8, 8)  # Neighboring pixels take the same branches, and finish together.


@dataclasses.dataclass(frozen=True)
class KernelProgram:
    """The computation of one thread.

    Attributes:
      graph: The scalar graph.
      grid_shape: Each example has a thread for each element of this shape.
      indices: The nodes of the thread's index in `grid_shape`.
      inputs: The input node of each dtype. All threads of an example share it.
      outputs: The values [size] of each dtype that a thread writes.
    """

    graph: Graph
    grid_shape: tuple[int, ...]
    indices: list[int]
    inputs: dict[DType, int]
    outputs: dict[DType, np.ndarray]

    @property
    def output_values(self) -> list[int]:
        return flatten_values(list(self.outputs.values())).tolist()

    @property
    def tile_shape(self) -> tuple[int, ...]:
        """The part of the grid that consecutive threads cover."""
        ndim = len(self.grid_shape)
        return (1,) * (ndim - 2) + _TILE_SHAPE if ndim >= 2 else (1,) * ndim

    @property
    def tile_counts(self) -> tuple[int, ...]:
        pairs = zip(self.grid_shape, self.tile_shape, strict=True)
        return tuple(math.ceil(size / tile_size) for size, tile_size in pairs)

    @property
    def threads_per_example(self) -> int:
        """The size of the grid, padded to whole tiles."""
        return math.prod(self.tile_counts) * math.prod(self.tile_shape)

    @functools.cached_property
    def tables(self) -> dict[DType, dict[int, np.ndarray]]:
        """For each dtype, the contents of the table nodes that the outputs depend on."""
        tables: dict[DType, dict[int, np.ndarray]] = {}
        for index in sorted(self.graph.find_live_nodes(self.output_values)):
            if (node := self.graph.nodes[index]).operation == "table":
                tables.setdefault(node.dtype, {})[index] = node.attribute
        return tables


def build_program(
    closed_jaxpr: Any,
    grid_shape: tuple[int, ...],
    interpreter_type: type[KernelInterpreter] = KernelInterpreter,
) -> KernelProgram:
    """Returns the program of a jaxpr that takes a thread's indices, then an example's arguments.

    Raises:
      UnsupportedProgramError: The jaxpr has no scalar form.
    """
    graph, avals = Graph(), closed_jaxpr.in_avals[len(grid_shape) :]
    for aval in closed_jaxpr.out_avals:
        if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended):
            raise UnsupportedProgramError(f"a result of dtype {aval.dtype} is not supported")
    indices = [
        graph.add_node(Node("index", "int32", (), axis), is_placed=False)
        for axis in range(len(grid_shape))
    ]
    inputs = {
        dtype: graph.make_buffer(dtype, sum(avals[i].size for i in group))
        for dtype, group in _group_by_dtype(avals).items()
    }
    elements = {dtype: graph.get_elements(buffer) for dtype, buffer in inputs.items()}
    arguments = [*map(np.array, indices), *unpack_leaves(elements, avals, ())]
    results = interpreter_type(graph).evaluate_jaxpr(closed_jaxpr, arguments)
    outputs = {
        dtype: flatten_values([results[i] for i in group])
        for dtype, group in _group_by_dtype(closed_jaxpr.out_avals).items()
    }
    return KernelProgram(graph, grid_shape, indices, inputs, outputs)


def pack_leaves(leaves: Sequence[jax.Array]) -> dict[DType, jax.Array]:
    """Returns the buffers [B, size] of `leaves` [B, ...]."""
    return {
        dtype: jnp.concatenate([leaves[i].reshape(len(leaves[i]), -1) for i in group], 1)
        for dtype, group in _group_by_dtype(leaves).items()
    }


def unpack_leaves(
    buffers: dict[DType, Any], avals: Sequence[Any], leading_shape: tuple[int, ...]
) -> list[Any]:
    """Returns a leaf [*leading_shape, ...] for each aval, from buffers [*leading_shape, size]."""
    leaves = {}
    for dtype, group in _group_by_dtype(avals).items():
        start = 0
        for i in group:
            part = buffers[dtype][..., start : start + avals[i].size]
            leaves[i], start = (
                part.reshape((*leading_shape, *avals[i].shape)),
                start + avals[i].size,
            )
    return [
        leaves[i] if aval.size else np.zeros((*leading_shape, *aval.shape), int)
        for i, aval in enumerate(avals)
    ]


def _group_by_dtype(arrays: Sequence[Any]) -> dict[DType, list[int]]:
    """Returns the indices of the arrays of each dtype, except for the empty arrays."""
    groups: dict[DType, list[int]] = {}
    for i, array in enumerate(arrays):
        if array.size:
            groups.setdefault(get_dtype_name(array.dtype), []).append(i)
    return groups
