"""Walks the live nodes of a scalar graph in the order of their execution."""

import abc
from collections.abc import Iterator, Sequence
from typing import Any

from mjx_catpol.compiler.graph import Block, Graph, Node
from mjx_catpol.compiler.operations import DType

# No node moves across one of these, so that a read precedes the write that would overwrite it.
_BARRIERS = ("loop", "branch", "write")


class Evaluator(abc.ABC):
    """Computes the result of each node, or emits the code that does.

    Attributes:
      scope: The result of each evaluated node. Inputs and indices must be added to it first.
    """

    def __init__(self, graph: Graph, outputs: Sequence[int]) -> None:
        self.graph = graph
        self.live_nodes = graph.find_live_nodes(outputs)
        self.scope: dict[int, Any] = {}
        self._schedules: dict[int, list[int]] = {}

    @abc.abstractmethod
    def make_constant(self, dtype: DType, number: float) -> Any: ...

    @abc.abstractmethod
    def negate_result(self, result: Any) -> Any: ...

    @abc.abstractmethod
    def read_element(self, buffer: Any, position: int) -> Any:
        """Returns an element of an input or a table."""

    @abc.abstractmethod
    def evaluate_node(self, index: int, node: Node, operands: list[Any]) -> Any:
        """Returns the result of a node that has no region."""

    @abc.abstractmethod
    def evaluate_loop(self, condition: int, blocks: Sequence[Block], variables: list[int]) -> None:
        """Leaves the final results of `variables` in `scope`."""

    @abc.abstractmethod
    def evaluate_branch(
        self, condition: int, blocks: Sequence[Block], variables: list[int]
    ) -> None:
        """Leaves the results of `variables` in `scope`."""

    def evaluate_block(self, block: Block) -> None:
        """Adds the results of the live nodes of `block` to `scope`."""
        for index in self.get_schedule(block):
            node = self.graph.nodes[index]
            if node.operation in ("loop", "branch"):
                evaluate = self.evaluate_loop if node.operation == "loop" else self.evaluate_branch
                evaluate(node.operands[0], node.attribute.blocks, self.get_live_variables(node))
            elif node.operation == "result":
                self.scope[index] = self.scope[node.operands[1]]
            else:
                operands = [self.read_value(value) for value in node.operands]
                self.scope[index] = self.evaluate_node(index, node, operands)

    def read_value(self, value: int) -> Any:
        """Returns the result of a value whose node is a leaf or was evaluated."""
        if value in self.scope:
            return self.scope[value]
        node = self.graph.nodes[abs(value)]
        if node.operation in ("constant", "undefined"):
            number = self.graph.get_constant(value)
            dtype = "int32" if abs(value) <= 1 else node.dtype  # These promote to any other dtype.
            return self.make_constant(dtype, 0 if number is None else number)
        if value < 0:
            return self.negate_result(self.read_value(-value))
        (buffer,) = node.operands
        return self.read_element(self.scope[buffer], value - buffer - 1)

    def read_sources(self, variables: Sequence[int], position: int) -> list[Any]:
        """Returns the result of the operand at `position` of each variable."""
        return [self.read_value(self.graph.nodes[x].operands[position]) for x in variables]

    def get_live_variables(self, region_node: Node) -> list[int]:
        return [x for x in region_node.attribute.variables if x in self.live_nodes]

    def get_schedule(self, block: Block) -> list[int]:
        """Returns the live nodes of `block`, in the order of their execution."""
        if id(block) not in self._schedules:
            schedule = self._schedules[id(block)] = []
            segment: list[int] = []
            for index in filter(self.live_nodes.__contains__, block):
                if self.graph.nodes[index].operation in _BARRIERS:
                    schedule += [*self._sort_depth_first(segment), index]
                    segment = []
                else:
                    segment.append(index)
            schedule += self._sort_depth_first(segment)
        return self._schedules[id(block)]

    def _sort_depth_first(self, segment: list[int]) -> Iterator[int]:
        """Yields each node shortly before its first use.

        Array code computes each step for all elements before the next, which needs a register for
        every element.
        """
        nodes, pending = self.graph.nodes, set(segment)
        used = {abs(value) for index in segment for value in nodes[index].operands}
        stack = [index for index in reversed(segment) if index not in used]
        while stack:
            index = stack[-1]
            operands = pending.intersection(map(abs, nodes[index].operands))
            if operands:
                stack += sorted(operands, reverse=True)
            elif stack.pop() in pending:
                pending.remove(index)
                yield index
