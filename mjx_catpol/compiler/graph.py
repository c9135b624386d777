"""A graph of scalar operations, with constant folding and common subexpression elimination.

A value is the index of its node. For floats, minus that index is the value's negation.
"""

import contextlib
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mjx_catpol.compiler.operations import COMPARISONS, DType, apply_operation

ZERO, ONE = 0, 1  # The values of the constants 0 and 1, in every dtype.
NEGATIVE_ZERO = -2  # The value of -0.0.

type Block = list[int]  # Nodes, in program order.


class UnsupportedProgramError(Exception):
    """The function cannot run as a scalar program, for example because it sorts."""

    source = ""  # The line that traced the operation, if it is known.

    def __str__(self) -> str:
        return super().__str__() + (self.source and f", at {self.source}")


class Node(NamedTuple):
    """An operation of `operations.py`, whose attribute is the dtype of its operands, or one of:

    | operation | operands | attribute | meaning |
    | constant | | the number | |
    | undefined | | | any number |
    | index | | the axis | the thread's index in its grid |
    | input | | | a read-only array, whose elements are the nodes that follow it |
    | table | | the contents | likewise, but constant |
    | element | array | | an element of an input or a table |
    | array | elements | | an array of one thread |
    | read | array, index | offset | `array[index + offset]` |
    | write | array, index, value | offset | `array` with that element replaced |
    | loop | condition | `Region` | runs the first block and, while `condition`, the second |
    | branch | condition | `Region` | runs the first block if `condition`, else the second |
    | variable | two values | | a loop's initial and next value, or each branch's result |
    | result | loop or branch, variable | | the final value of `variable` |
    """

    operation: str
    dtype: DType
    operands: tuple[int, ...] = ()
    attribute: Any = None


class Region(NamedTuple):
    """The contents of a loop or a branch."""

    blocks: tuple[Block, Block]
    variables: tuple[int, ...]


class Graph:
    """A builder whose methods take and return values, and simplify where they can.

    Attributes:
      nodes: Every node that was created, including those that no output depends on.
      depths: The number of blocks around each node, not counting `root_block`.
      array_sizes: The length of each node that is an array.
      element_count: The number of nodes that are elements of inputs and tables.
      root_block: The nodes outside all loops and branches. Constants and inputs are in no block.
      folds_zeros: Whether `0 * x`, `0 / x` and `x - x` are 0, and a zero's sign is arbitrary.
    """

    def __init__(self) -> None:
        self.nodes = [Node("constant", "bool", (), 0), Node("constant", "bool", (), 1)]
        self.nodes.append(Node("constant", "float32", (), 0.0))
        self.depths = [0, 0, 0]
        self.array_sizes: dict[int, int] = {}
        self.element_count = 0
        self.root_block: Block = []
        self.folds_zeros = False
        self._open_blocks = [self.root_block]
        self._visible_nodes: dict[Node, int] = {}
        self._tables: dict[tuple[DType, bytes], int] = {}

    @property
    def depth(self) -> int:
        """The depth of the next node."""
        return len(self._open_blocks) - 1

    @contextlib.contextmanager
    def open_block(self, block: Block) -> Iterator[None]:
        """Appends new nodes to `block`. Nodes outside it cannot reuse them."""
        self._open_blocks.append(block)
        yield
        for index in self._open_blocks.pop():
            if not isinstance(self.nodes[index].attribute, Region):
                self._visible_nodes.pop(self.nodes[index], None)

    def add_node(self, node: Node, depth: int | None = None, *, is_placed: bool = True) -> int:
        """Returns a new node, appended to the open block at `depth` (by default the innermost)."""
        depth = self.depth if depth is None else depth
        if is_placed:
            self._open_blocks[depth].append(len(self.nodes))
        self.nodes.append(node)
        self.depths.append(depth)
        return len(self.nodes) - 1

    def intern_node(self, node: Node, depth: int | None = None, *, is_placed: bool = True) -> int:
        """Returns a visible node that equals `node`, or else `add_node(...)`."""
        if (index := self._visible_nodes.get(node)) is None:
            index = self._visible_nodes[node] = self.add_node(node, depth, is_placed=is_placed)
        return index

    def make_buffer(self, dtype: DType, size: int, contents: np.ndarray | None = None) -> int:
        """Returns the node of a new input, or of a table if it has `contents`."""
        node = Node("input" if contents is None else "table", dtype, (), contents)
        buffer = self.add_node(node, 0, is_placed=False)
        self.array_sizes[buffer] = size
        # The elements share one object, because a texture has millions.
        self.nodes += [Node("element", dtype, (buffer,))] * size
        self.depths += [0] * size
        self.element_count += size
        return buffer

    def intern_table(self, contents: np.ndarray) -> int:
        """Returns the node of a table with the elements of `contents`, in row-major order."""
        key = (contents.dtype.name, contents.tobytes())
        if key not in self._tables:
            self._tables[key] = self.make_buffer(key[0], contents.size, contents.ravel())
        return self._tables[key]

    def get_elements(self, buffer: int) -> np.ndarray:
        """Returns the values [size] of the elements of an input or a table."""
        return buffer + 1 + np.arange(self.array_sizes[buffer])

    def make_constant(self, dtype: DType, number: float) -> int:
        """Returns the value of `number`, which `dtype` must represent."""
        if dtype[0] == "f" and math.copysign(1, number) < 0:
            return self.emit_neg(dtype, self.make_constant(dtype, -number))
        if number in (0, 1):
            return int(number)
        number = math.nan if math.isnan(number) else number  # Only this object equals itself.
        return self.intern_node(Node("constant", dtype, (), number), 0, is_placed=False)

    def get_constant(self, value: int) -> float | None:
        """Returns the number that `value` equals, or None if it is not a constant."""
        node = self.nodes[abs(value)]
        if node.operation != "constant":
            return None
        return -node.attribute if value < 0 else node.attribute

    def emit_neg(self, dtype: DType, a: int) -> int:
        """Returns `-a`."""
        if dtype[0] != "f":
            return self.emit_sub(dtype, ZERO, a)
        if a in (ZERO, NEGATIVE_ZERO):
            return NEGATIVE_ZERO if a == ZERO and not self.folds_zeros else ZERO
        return -a

    def emit_add(self, dtype: DType, a: int, b: int) -> int:
        """Returns `a + b`."""
        if (self.folds_zeros or dtype[0] != "f") and (ZERO in (a, b) or a == -b):
            return a + b
        if abs(a) > abs(b):
            a, b = b, a
        if a < 0 and self.folds_zeros:
            return -self.emit_call("add", dtype, -a, -b)
        return self.emit_call("add", dtype, a, b)

    def emit_sub(self, dtype: DType, a: int, b: int) -> int:
        """Returns `a - b`."""
        if b == ZERO:
            return a
        if dtype[0] == "f":
            return self.emit_add(dtype, a, self.emit_neg(dtype, b))
        return self.emit_call("sub", dtype, a, b)

    def emit_mul(self, dtype: DType, a: int, b: int) -> int:
        """Returns `a * b`."""
        if ZERO in (a, b) and (self.folds_zeros or dtype[0] != "f"):
            return ZERO
        if {a, b} & {ZERO, NEGATIVE_ZERO}:
            return self.emit_call("mul", dtype, a, b)
        if ONE in (abs(a), abs(b)):
            return a * b
        product = self.emit_call("mul", dtype, *sorted((abs(a), abs(b))))
        return product if a * b > 0 else self.emit_neg(dtype, product)

    def emit_comparison(
        self, name: str, compared_dtype: DType, dtype: DType, a: int, b: int, *results: int
    ) -> int:
        """Returns `results[0] if COMPARISONS[name](a, b) else results[1]`."""
        on_true, on_false = results
        x, y = self.get_constant(a), self.get_constant(b)
        if x is not None and y is not None:
            return on_true if COMPARISONS[name](x, y) else on_false
        if on_true == on_false:
            return on_false
        if name == "if_less" and (a == b or x == math.inf or y == -math.inf):
            return on_false
        return self.intern_node(Node(name, dtype, (a, b, *results), compared_dtype))

    def emit_select(self, dtype: DType, condition: int, on_true: int, on_false: int) -> int:
        """Returns `on_true if condition else on_false`."""
        name, _, operands, compared_dtype = self.nodes[condition]
        if name in COMPARISONS and operands[2:] in ((ONE, ZERO), (ZERO, ONE)):
            results = (on_true, on_false) if operands[2] == ONE else (on_false, on_true)
            return self.emit_comparison(name, compared_dtype, dtype, *operands[:2], *results)
        return self.emit_comparison("if_less", "bool", dtype, ZERO, condition, on_true, on_false)

    def emit_call(
        self, name: str, dtype: DType, *operands: int, operand_dtype: DType | None = None
    ) -> int:
        """Returns the result of the operation `name`, which is folded if it is constant."""
        operand_dtype = operand_dtype or dtype
        for operand in operands:
            if self.nodes[abs(operand)].operation != "constant":
                return self.intern_node(Node(name, dtype, operands, operand_dtype))
        with np.errstate(all="ignore"):
            result = apply_operation(name, dtype, operand_dtype, *map(self.get_constant, operands))
        return self.make_constant(dtype, result.item())

    def find_live_nodes(self, values: Sequence[int]) -> set[int]:
        """Returns the nodes that `values` depend on."""
        live_nodes, stack = set(), list(values)
        while stack:
            if (index := abs(stack.pop())) not in live_nodes:
                live_nodes.add(index)
                stack += self.nodes[index].operands
        return live_nodes

    def require_float_operations(self, values: Sequence[int], operations: Collection[str]) -> None:
        """Checks that a back end with only floats and `operations` can compute `values`.

        Raises:
          UnsupportedProgramError: It cannot.
        """
        for index in self.find_live_nodes(values):
            name, dtype, _, _ = self.nodes[index]
            is_leaf = name in ("constant", "undefined", "input", "element")
            # Narrow and unsigned integers are expected to wrap around.
            if not (is_leaf or name in operations) or dtype.startswith(("u", "int8", "int16")):
                raise UnsupportedProgramError(f"the operation {name!r} on {dtype} is not supported")


def map_elements(function: Any, *arrays: Any) -> np.ndarray:
    """Applies a function of values to each element of the broadcast `arrays`."""
    with np.errstate(all="ignore"):  # Constants may be NaN or infinite.
        return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), int)


def flatten_values(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Returns the values of all `arrays` as one vector."""
    return np.concatenate([np.zeros(0, int), *(array.ravel() for array in arrays)])
