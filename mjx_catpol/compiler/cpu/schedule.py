"""Schedules a scalar graph into bundles: independent instructions with the same opcode."""

import collections
import dataclasses
import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mjx_catpol.compiler.graph import NEGATIVE_ZERO, ONE, ZERO, Graph, flatten_values
from mjx_catpol.compiler.operations import COMPARISONS, MATH_FUNCTIONS

MAX_OPERAND_COUNT = 4
_LEAVES = ("constant", "undefined", "element")
_BUNDLE_WIDTHS = (8, 16, 32, 64)
_BUNDLE_OVERHEAD = 12  # The cost of dispatching a bundle, in instructions.


class _Instruction(NamedTuple):
    opcode: str
    operands: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Tape:
    """A scheduled program for a register machine.

    The registers hold the constants, then the inputs, then the blocks that bundles write.

    Attributes:
      constants: [constants], the contents of the first registers.
      input_indices: The arguments that the program reads.
      register_count: The number of registers.
      operations: Each opcode in use, its operand count, and the capacity of its bundles.
      operation_indices: [bundles], into `operations`.
      source_registers: [bundles, MAX_OPERAND_COUNT, width].
      source_signs: [bundles, MAX_OPERAND_COUNT, width], factors of the operands.
      target_registers: [bundles], the first register that each bundle writes.
      outputs: The registers and signs of each result.
    """

    constants: np.ndarray
    input_indices: list[int]
    register_count: int
    operations: list[tuple[str, int, int]]
    operation_indices: np.ndarray
    source_registers: np.ndarray
    source_signs: np.ndarray
    target_registers: np.ndarray
    outputs: list[tuple[np.ndarray, np.ndarray]]


def schedule_graph(
    graph: Graph, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]
) -> Tape:
    """Returns the tape that computes `outputs`, at the bundle width of least estimated cost.

    Raises:
      UnsupportedProgramError: The graph has an operation that floats cannot represent.
    """
    operations = {"add", "sub", "mul", "convert", *COMPARISONS, *MATH_FUNCTIONS}
    graph.require_float_operations(flatten_values(outputs).tolist(), operations)
    output_nodes = set(np.abs(flatten_values(outputs)).tolist())
    instructions = _select_instructions(graph, output_nodes)
    schedules = {width: _schedule_bundles(instructions, width) for width in _BUNDLE_WIDTHS}
    width = min(schedules, key=lambda width: len(schedules[width]) * (_BUNDLE_OVERHEAD + width))
    bundles = schedules[width]

    read_nodes = {abs(value) for _, operands in instructions.values() for value in operands}
    read_nodes |= output_nodes | {ZERO}
    constants = sorted(
        node for node in read_nodes if graph.nodes[node].operation in ("constant", "undefined")
    )
    input_indices = [
        i for i, nodes in enumerate(inputs) if not read_nodes.isdisjoint(nodes.ravel().tolist())
    ]
    preloaded = constants + [node for i in input_indices for node in inputs[i].ravel().tolist()]
    node_registers = np.zeros(len(graph.nodes), np.int32)
    node_registers[preloaded] = range(len(preloaded))
    targets = len(preloaded) + width * _allocate_blocks(instructions, bundles, output_nodes)

    sources = np.zeros((len(bundles), MAX_OPERAND_COUNT, width), int)
    for index, nodes in enumerate(bundles):
        node_registers[nodes] = targets[index] + np.arange(len(nodes))
        operands = np.transpose([instructions[node].operands for node in nodes])
        sources[index, : len(operands), : len(nodes)] = operands
    operand_counts = {opcode: len(operands) for opcode, operands in instructions.values()}
    opcodes = sorted(operand_counts)
    operation_indices = [opcodes.index(instructions[nodes[0]].opcode) for nodes in bundles]
    return Tape(
        constants=np.array([graph.get_constant(node) or 0 for node in constants]),
        input_indices=input_indices,
        register_count=int(targets.max()) + width if bundles else len(preloaded),
        operations=[
            (opcode, operand_counts[opcode], _get_bundle_capacity(opcode, width))
            for opcode in opcodes
        ],
        operation_indices=np.array(operation_indices, np.int32),
        source_registers=node_registers[np.abs(sources)],
        source_signs=np.sign(sources),
        target_registers=targets,
        outputs=[(node_registers[np.abs(output)], np.sign(output)) for output in outputs],
    )


def _select_instructions(graph: Graph, output_nodes: set[int]) -> dict[int, _Instruction]:
    """Returns the instructions of the live nodes in order, with sums and products as `fma`."""
    use_counts = collections.Counter(output_nodes)
    for node in reversed(range(len(graph.nodes))):
        if node in use_counts and graph.nodes[node].operation not in _LEAVES:
            use_counts.update(map(abs, graph.nodes[node].operands))

    instructions: dict[int, _Instruction] = {}
    for node in sorted(use_counts):
        name, dtype, operands, _ = graph.nodes[node]
        if name == "mul":
            instructions[node] = _Instruction("fma", (*operands, NEGATIVE_ZERO))  # Keeps -0.
        elif name == "convert":
            instructions[node] = _Instruction("fma", (operands[0], ONE, ZERO))
        elif name == "sub":
            instructions[node] = _Instruction("fma", (operands[1], -ONE, operands[0]))
        elif name == "add":
            instructions[node] = _Instruction("fma", (operands[0], ONE, operands[1]))
            for term, addend in (operands[::-1], operands):
                term_name, _, factors, _ = graph.nodes[abs(term)]
                if term_name == "mul" and use_counts[abs(term)] == 1:
                    del instructions[abs(term)]
                    signed_factor = factors[0] if term > 0 else graph.emit_neg(dtype, factors[0])
                    instructions[node] = _Instruction("fma", (signed_factor, factors[1], addend))
                    break
        elif name not in _LEAVES:
            instructions[node] = _Instruction(name, operands)
    return instructions


def _get_bundle_capacity(opcode: str, width: int) -> int:
    # Few calls of an expensive function are ready at once, and padding costs as much as they do.
    return width if opcode in ("fma", "if_less") else min(_BUNDLE_WIDTHS)


def _schedule_bundles(instructions: dict[int, _Instruction], width: int) -> list[list[int]]:
    """Returns the nodes of each bundle, by list scheduling with critical-path priority."""
    consumers = collections.defaultdict(list)
    pending_counts = {}
    for node, (_, operands) in instructions.items():
        producers = {abs(value) for value in operands if abs(value) in instructions}
        pending_counts[node] = len(producers)
        for producer in producers:
            consumers[producer].append(node)
    path_lengths: dict[int, int] = {}
    for node in reversed(instructions):
        path_lengths[node] = 1 + max(map(path_lengths.__getitem__, consumers[node]), default=0)

    ready: dict[str, list[tuple[int, int]]] = {opcode: [] for opcode, _ in instructions.values()}

    def mark_ready(node: int) -> None:
        heapq.heappush(ready[instructions[node].opcode], (-path_lengths[node], node))

    for node in instructions:
        if not pending_counts[node]:
            mark_ready(node)
    bundles = []
    while any(ready.values()):
        opcode = min(filter(ready.get, ready), key=lambda opcode: ready[opcode][0])
        count = min(_get_bundle_capacity(opcode, width), len(ready[opcode]))
        bundles.append([heapq.heappop(ready[opcode])[1] for _ in range(count)])
        for consumer in (consumer for node in bundles[-1] for consumer in consumers[node]):
            pending_counts[consumer] -= 1
            if not pending_counts[consumer]:
                mark_ready(consumer)
    return bundles


def _allocate_blocks(
    instructions: dict[int, _Instruction], bundles: list[list[int]], output_nodes: set[int]
) -> np.ndarray:
    """Returns the register block of each bundle. Dead blocks are reused, to stay in the cache."""
    last_uses = {
        abs(value): index
        for index, nodes in enumerate(bundles)
        for node in nodes
        for value in instructions[node].operands
    } | dict.fromkeys(output_nodes, len(bundles))
    blocks_by_last_use: dict[int, list[int]] = collections.defaultdict(list)
    free_blocks, blocks, block_count = [], [], 0
    for index, nodes in enumerate(bundles):
        free_blocks += blocks_by_last_use.pop(index, [])
        if not free_blocks:
            free_blocks, block_count = [block_count], block_count + 1
        blocks.append(free_blocks.pop())
        blocks_by_last_use[max(last_uses[node] for node in nodes)].append(blocks[-1])
    return np.array(blocks, np.int32)
