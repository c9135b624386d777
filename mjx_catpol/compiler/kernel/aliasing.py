"""Decides which updates of a thread's arrays can happen in place."""

from mjx_catpol.compiler.graph import Block
from mjx_catpol.compiler.kernel.evaluation import Evaluator


def find_in_place_updates(evaluator: Evaluator) -> set[int]:
    """Returns the writes and variables that may take over the memory of their first operand.

    They may if nothing uses that array later, in this iteration of a loop or in the next.
    """
    graph, in_place = evaluator.graph, set()

    def visit_update(index: int, used_later: set[int], loop_depth: int) -> None:
        array = graph.nodes[index].operands[0]
        if array not in used_later and graph.depths[array] >= loop_depth:
            in_place.add(index)
        used_later.add(array)

    def visit_block(block: Block, used_later: set[int], loop_depth: int, depth: int) -> None:
        for index in reversed(evaluator.get_schedule(block)):
            node = graph.nodes[index]
            if node.operation == "read":
                used_later.add(node.operands[0])
            elif node.operation == "write":
                visit_update(index, used_later, loop_depth)
            elif node.operation in ("loop", "branch"):
                first_block, second_block = node.attribute.blocks
                variables = [
                    x for x in evaluator.get_live_variables(node) if x in graph.array_sizes
                ]
                second_uses = used_later | {graph.nodes[x].operands[1] for x in variables}
                if node.operation == "loop":
                    visit_block(second_block, second_uses, depth + 1, depth + 2)
                    used_later.update(second_uses, variables)
                    visit_block(first_block, used_later, depth + 1, depth + 1)
                for variable in reversed(variables):
                    visit_update(variable, used_later, loop_depth)
                if node.operation == "branch":
                    visit_block(first_block, used_later, loop_depth, depth + 1)
                    visit_block(second_block, second_uses, loop_depth, depth + 1)
                    used_later |= second_uses

    visit_block(graph.root_block, set(), loop_depth=0, depth=0)
    return in_place
