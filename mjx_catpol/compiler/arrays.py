"""Arrays in memory, which a thread needs for dynamic indices. All other arrays are just values."""

from typing import NamedTuple

import numpy as np

from mjx_catpol.compiler.graph import ZERO, Graph, Node
from mjx_catpol.compiler.operations import DType


class Location(NamedTuple):
    """The addresses of some values: `array[index + offsets]`."""

    array: int
    index_value: int
    offsets: np.ndarray


def locate_values(graph: Graph, values: np.ndarray) -> Location | None:
    """Returns the location of `values`, if they were all read at one index of one array."""
    if not values.size or values.min() <= 0:
        return None
    first = graph.nodes[values.flat[0]]
    if first.operation == "element":
        (array,) = first.operands
        is_inside = array < values.min() and values.max() <= array + graph.array_sizes[array]
        return Location(array, ZERO, values - (array + 1)) if is_inside else None
    if first.operation != "read":
        return None
    nodes = [graph.nodes[value] for value in values.ravel().tolist()]
    if any(node[:3] != first[:3] for node in nodes):
        return None
    array, index = first.operands
    return Location(array, index, np.reshape([node.attribute for node in nodes], values.shape))


def find_thread_array(graph: Graph, values: np.ndarray) -> int | None:
    """Returns the writable array whose elements are exactly `values`, if there is one."""
    if (location := locate_values(graph, values)) is None:
        return None
    array, index, offsets = location
    is_whole = index == ZERO and np.array_equal(offsets.ravel(), range(graph.array_sizes[array]))
    return array if is_whole and graph.nodes[array].operation not in ("input", "table") else None


def store_for_reading(graph: Graph, dtype: DType, values: np.ndarray) -> Location:
    """Stores `values` in row-major order, outside every loop in which they are invariant."""
    elements = tuple(values.ravel().tolist())
    numbers = list(map(graph.get_constant, elements))
    if None not in numbers:
        array = graph.intern_table(np.array(numbers, dtype))
    else:
        depth = max(graph.depths[abs(value)] for value in elements)
        array = graph.intern_node(Node("array", dtype, elements), depth)
        graph.array_sizes[array] = values.size
    return Location(array, ZERO, np.arange(values.size).reshape(values.shape))


def store_for_writing(graph: Graph, dtype: DType, values: np.ndarray) -> int:
    """Returns a writable array that holds `values` in row-major order."""
    if (array := find_thread_array(graph, values)) is None:
        array = graph.add_node(Node("array", dtype, tuple(values.ravel().tolist())))
        graph.array_sizes[array] = values.size
    return array


def emit_read(graph: Graph, array: int, index: int, offset: int) -> int:
    """Returns `array[index + offset]`."""
    return graph.intern_node(Node("read", graph.nodes[array].dtype, (array, index), offset))


def emit_write(graph: Graph, array: int, index: int, offset: int, value: int) -> int:
    """Returns `array` with `value` at `index + offset`."""
    result = graph.add_node(Node("write", graph.nodes[array].dtype, (array, index, value), offset))
    graph.array_sizes[result] = graph.array_sizes[array]
    return result


def read_elements(graph: Graph, array: int, shape: tuple[int, ...]) -> np.ndarray:
    """Returns all elements of `array`."""
    offsets = range(graph.array_sizes[array])
    return np.reshape([emit_read(graph, array, ZERO, offset) for offset in offsets], shape)
