"""Lowers gathers, scatters and dynamic slices: to nothing, to selects, or to loads and stores."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from mjx_catpol.compiler import arrays
from mjx_catpol.compiler.elementwise import Rules, emit_conversion
from mjx_catpol.compiler.graph import ONE, ZERO, Graph, map_elements
from mjx_catpol.compiler.operations import DType


class _DynamicAxis(NamedTuple):
    axis: int
    starts: np.ndarray  # int32 values in [0, start_count)
    start_count: int


class Access(NamedTuple):
    """The accessed elements of an operand. Arrays have the shape of the accessed values."""

    positions: np.ndarray  # flat indices into the operand, if all dynamic starts are zero
    dynamic_axes: list[_DynamicAxis]
    mask: np.ndarray  # bool values, false where an access is out of bounds and does not happen


class Indexer:
    """Lowers accesses into `graph`."""

    def __init__(
        self, graph: Graph, get_rules: Callable[[DType], Rules], max_select_count: float
    ) -> None:
        """A dynamic index with over `max_select_count` possible values accesses memory."""
        self._graph, self._get_rules, self._max_select_count = graph, get_rules, max_select_count

    def resolve_slice(
        self,
        operand: np.ndarray,
        starts: Sequence[np.ndarray],
        index_dtype: DType,
        shape: tuple[int, ...],
    ) -> Access:
        """Returns the access of a dynamic slice of `shape`."""
        indices = dict(enumerate(starts))
        return self._resolve_access(
            operand, np.indices(shape), indices, index_dtype, is_masked=False
        )

    def resolve_indices(
        self,
        operand: np.ndarray,
        indices: np.ndarray,
        index_dtype: DType,
        shape: tuple[int, ...],
        params: dict[str, Any],
    ) -> Access:
        """Returns the access of a gather whose result, or a scatter whose updates, have `shape`."""
        dims = params["dimension_numbers"]
        if isinstance(dims, jax.lax.GatherDimensionNumbers):
            window_dims, collapsed_dims = dims.offset_dims, dims.collapsed_slice_dims
            indexed_dims = dims.start_index_map
            index_batching_dims = dims.start_indices_batching_dims
            is_masked = params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP
        else:
            window_dims, collapsed_dims = dims.update_window_dims, dims.inserted_window_dims
            indexed_dims = dims.scatter_dims_to_operand_dims
            index_batching_dims = dims.scatter_indices_batching_dims
            is_masked = params["mode"] != jax.lax.GatherScatterMode.CLIP
        grid = np.indices(shape)
        batch_index = tuple(grid[axis] for axis in range(len(shape)) if axis not in window_dims)
        offsets = np.zeros((operand.ndim, *shape), int)
        unsliced_dims = (*collapsed_dims, *dims.operand_batching_dims)
        sliced_dims = [axis for axis in range(operand.ndim) if axis not in unsliced_dims]
        offsets[sliced_dims] = grid[list(window_dims)]
        for axis, index_axis in zip(dims.operand_batching_dims, index_batching_dims, strict=True):
            offsets[axis] = batch_index[index_axis]
        starts = {axis: indices[..., i][batch_index] for i, axis in enumerate(indexed_dims)}
        return self._resolve_access(operand, offsets, starts, index_dtype, is_masked=is_masked)

    def emit_gather(
        self, dtype: DType, operand: np.ndarray, access: Access, fill_value: int = ZERO
    ) -> np.ndarray:
        """Returns the accessed elements of `operand`, and `fill_value` for those out of bounds."""
        select = self._get_rules(dtype)["select"]
        result = operand.ravel()[access.positions]
        if self._needs_memory(access):
            # An element that is the same for every index, such as a zero, needs no load.
            axes = tuple(dynamic.axis for dynamic in access.dynamic_axes)
            is_uniform = operand.min(axes, keepdims=True) == operand.max(axes, keepdims=True)
            is_uniform = np.broadcast_to(is_uniform, operand.shape).flat[access.positions]
            result = np.where(is_uniform, result, self._load_elements(dtype, operand, access))
        else:
            for mask, positions in itertools.islice(
                self._enumerate_cases(operand, access), 1, None
            ):
                result = map_elements(select, mask, operand.ravel()[positions], result)
        if (access.mask == ONE).all():
            return result
        return map_elements(select, access.mask, result, fill_value)

    def emit_scatter(
        self, dtype: DType, operand: np.ndarray, access: Access, updates: np.ndarray, combiner: str
    ) -> np.ndarray:
        """Returns `operand` with `updates`, which the primitive `combiner` applies, if any."""
        graph, rules = self._graph, self._get_rules(dtype)

        def update_element(mask: int, old: int, update: int) -> int:
            return rules["select"](mask, rules[combiner](old, update) if combiner else update, old)

        def zip_elements(*columns: np.ndarray) -> Iterator[tuple[int, ...]]:
            return zip(*(x.ravel().tolist() for x in np.broadcast_arrays(*columns)), strict=True)

        if self._needs_memory(access):
            array = arrays.store_for_writing(graph, dtype, operand)
            indices = self._emit_addresses(access, ZERO, _get_strides(operand.shape))
            elements = zip_elements(indices, access.positions, access.mask, updates)
            for index, offset, mask, update in elements:
                value = update_element(mask, arrays.emit_read(graph, array, index, offset), update)
                array = arrays.emit_write(graph, array, index, offset, value)
            return arrays.read_elements(graph, array, operand.shape)
        result = operand.ravel().tolist()
        for case_mask, positions in self._enumerate_cases(operand, access):
            masks = map_elements(self._get_rules("bool")["and"], case_mask, access.mask)
            for mask, position, update in zip_elements(masks, positions, updates):
                result[position] = update_element(mask, result[position], update)
        return np.array(result, int).reshape(operand.shape)

    def _resolve_access(
        self,
        operand: np.ndarray,
        offsets: np.ndarray,
        starts: dict[int, np.ndarray],
        index_dtype: DType,
        *,
        is_masked: bool,
    ) -> Access:
        """Adds the values `starts` of some axes to `offsets` [operand.ndim, ...]."""
        graph, rules, emit_and = (
            self._graph,
            self._get_rules(index_dtype),
            self._get_rules("bool")["and"],
        )
        strides = _get_strides(operand.shape)
        positions = np.asarray(np.tensordot(strides, offsets, 1), int)
        mask, dynamic_axes = np.full(positions.shape, ONE), []
        for axis, start in starts.items():
            max_start = operand.shape[axis] - 1 - int(offsets[axis].max())
            numbers = [graph.get_constant(value) for value in np.ravel(start).tolist()]
            if None not in numbers:
                constant_start = np.array(numbers, int).reshape(np.shape(start))
                positions = positions + constant_start.clip(0, max_start) * strides[axis]
                if is_masked:
                    mask = np.where((constant_start < 0) | (constant_start > max_start), ZERO, mask)
                continue
            max_start = min(max_start, np.iinfo(index_dtype).max)
            upper_bound = graph.make_constant(index_dtype, max_start)
            clamped = map_elements(rules["clamp"], ZERO, start, upper_bound)
            if is_masked:
                mask = map_elements(emit_and, mask, map_elements(rules["eq"], start, clamped))
            if max_start:
                convert = functools.partial(emit_conversion, graph, index_dtype, "int32")
                dynamic_axes.append(
                    _DynamicAxis(axis, map_elements(convert, clamped), max_start + 1)
                )
        return Access(positions, dynamic_axes, mask)

    def _needs_memory(self, access: Access) -> bool:
        return math.prod(axis.start_count for axis in access.dynamic_axes) > self._max_select_count

    def _enumerate_cases(
        self, operand: np.ndarray, access: Access
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields the mask and the positions for each combination of dynamic starts."""
        emit_equal, emit_and = self._get_rules("int32")["eq"], self._get_rules("bool")["and"]
        strides = _get_strides(operand.shape)
        for case in np.ndindex(*(dynamic.start_count for dynamic in access.dynamic_axes)):
            mask, positions = np.array(ONE), access.positions
            for (axis, starts, _), start in zip(access.dynamic_axes, case, strict=True):
                is_start = map_elements(
                    emit_equal, starts, self._graph.make_constant("int32", start)
                )
                mask = map_elements(emit_and, mask, is_start)
                positions = positions + start * strides[axis]
            yield mask, positions

    def _load_elements(self, dtype: DType, operand: np.ndarray, access: Access) -> np.ndarray:
        """Loads from the array that `operand` is a strided view of, or else from a new one."""
        graph, axes = self._graph, [dynamic.axis for dynamic in access.dynamic_axes]
        location = arrays.locate_values(graph, operand)
        if location is None or any(np.ptp(np.diff(location.offsets, axis=i)) for i in axes):
            location = arrays.store_for_reading(graph, dtype, operand)
        strides = {axis: np.diff(location.offsets, axis=axis).flat[0] for axis in axes}
        indices = self._emit_addresses(access, location.index_value, strides)
        read = functools.partial(arrays.emit_read, graph, location.array)
        return map_elements(read, indices, location.offsets.ravel()[access.positions])

    def _emit_addresses(self, access: Access, base: int, strides: Any) -> np.ndarray:
        """Returns `base` plus the product of each dynamic start and `strides[axis]`."""
        rules, addresses = self._get_rules("int32"), np.array(base)
        for axis, starts, _ in access.dynamic_axes:
            stride = self._graph.make_constant("int32", int(strides[axis]))
            addresses = map_elements(
                rules["add"], addresses, map_elements(rules["mul"], starts, stride)
            )
        return addresses


def _get_strides(shape: tuple[int, ...]) -> np.ndarray:
    return np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], int)
