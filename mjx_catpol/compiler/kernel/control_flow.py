"""Lowers loops and branches to a scalar graph. A kernel's thread executes them; a tape cannot."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mjx_catpol.compiler import arrays
from mjx_catpol.compiler.graph import ONE, ZERO, Block, Graph, Node, Region, map_elements
from mjx_catpol.compiler.operations import DType
from mjx_catpol.compiler.scalarize import Arrays, Equation, Interpreter, get_dtype_name


class _Variables:
    """The variables that hold one array of a loop's carry or of a branch's results.

    An array that is written at a dynamic index stays in memory, as one variable. Any other has a
    variable for each element in `is_varying`, and its remaining elements are those of `base`.
    """

    def __init__(self, graph: Graph, dtype: DType, base: np.ndarray, is_varying: Any) -> None:
        self._graph, self._dtype, self._base = graph, dtype, base
        self._is_varying, self._is_in_memory = np.array(is_varying), False
        self.nodes: list[int] = []

    def widen_to_hold(self, values: np.ndarray, depth: int) -> bool:
        """Returns whether the variables must change to hold `values` of a block at `depth`."""
        if self._is_in_memory:
            return False
        array = arrays.find_thread_array(self._graph, values)
        self._is_in_memory = array is not None and self._graph.depths[array] >= depth
        is_missing = ~self._is_varying & (values != self._base)
        self._is_varying |= is_missing
        return self._is_in_memory or bool(is_missing.any())

    def create_nodes(self) -> None:
        graph, count = self._graph, 1 if self._is_in_memory else self._is_varying.sum()
        node = Node("variable", self._dtype)
        self.nodes = [graph.add_node(node, is_placed=False) for _ in range(count)]

    def pack_values(self, values: np.ndarray) -> list[int]:
        """Returns the value of each variable, if the array is `values`."""
        if self._is_in_memory:
            return [arrays.store_for_writing(self._graph, self._dtype, values)]
        return values[self._is_varying].tolist()

    def unpack_values(self, packed: Sequence[int]) -> np.ndarray:
        """Inverts `pack_values`."""
        if self._is_in_memory:
            self._graph.array_sizes[packed[0]] = self._base.size
            return arrays.read_elements(self._graph, packed[0], self._base.shape)
        values = self._base.copy()
        values[self._is_varying] = packed
        return values


class ControlFlowInterpreter(Interpreter):
    """An `Interpreter` that also lowers `while`, `scan` and `cond`, and has arrays in memory."""

    max_select_count: float = 4

    def apply_equation(self, equation: Equation, args: Arrays) -> Any:
        name = equation.primitive.name
        if name == "while":
            return self._lower_while(args, _get_dtypes(equation.outvars), **equation.params)
        if name == "scan":
            return self._lower_scan(equation, args)
        if name == "cond":
            return self._lower_cond(equation, args, first_index=0)
        return super().apply_equation(equation, args)

    def _lower_while(
        self,
        args: Arrays,
        dtypes: list[DType],
        *,
        cond_jaxpr: Any,
        body_jaxpr: Any,
        cond_nconsts: int,
        body_nconsts: int,
    ) -> Arrays:
        const_count = cond_nconsts + body_nconsts
        cond_consts, body_consts = args[:cond_nconsts], args[cond_nconsts:const_count]
        emit_any, select = self.get_rules("bool")["or"], self.graph.emit_select

        def evaluate_condition(carry: Arrays) -> int:
            (is_active,) = self.evaluate_jaxpr(cond_jaxpr, cond_consts + carry)
            return functools.reduce(emit_any, is_active.ravel().tolist())

        def evaluate_body(carry: Arrays) -> Arrays:
            next_carry = self.evaluate_jaxpr(body_jaxpr, body_consts + carry)
            if cond_jaxpr.out_avals[0].size == 1:
                return next_carry
            # Under `vmap`, the condition has the leading axes of the carry.
            (is_active,) = self.evaluate_jaxpr(cond_jaxpr, cond_consts + carry)
            return [
                map_elements(functools.partial(select, dtype), is_active.T, new.T, old.T).T
                for dtype, new, old in zip(dtypes, next_carry, carry, strict=True)
            ]

        return self._emit_loop(args[const_count:], dtypes, evaluate_condition, evaluate_body)

    def _lower_scan(self, equation: Equation, args: Arrays) -> Arrays:
        graph, rules, indexer = self.graph, self.get_rules("int32"), self.indexer
        params = equation.params
        body, length = params["jaxpr"], params["length"]
        xs_count = sum(arg.ndim > aval.ndim for arg, aval in zip(args, body.in_avals, strict=True))
        carry_count = sum(
            outvar.aval.ndim == aval.ndim
            for outvar, aval in zip(equation.outvars, body.out_avals, strict=True)
        )
        xs_start = len(args) - xs_count
        consts, xs = args[: xs_start - carry_count], args[xs_start:]
        xs_dtypes, dtypes = _get_dtypes(equation.invars[xs_start:]), _get_dtypes(equation.outvars)
        last_index = graph.make_constant("int32", length - 1)

        def resolve_row(array: np.ndarray, index: int) -> Any:
            starts = [np.array(index)] + [np.array(ZERO)] * (array.ndim - 1)
            return indexer.resolve_slice(array, starts, "int32", (1, *array.shape[1:]))

        def run_iteration(state: Arrays) -> Arrays:
            """Advances the state: the iteration count, the carry, and the stacked outputs."""
            count, carry, ys = state[0].item(), state[1 : 1 + carry_count], state[1 + carry_count :]
            index = rules["sub"](last_index, count) if params["reverse"] else count
            rows = [
                (indexer.emit_gather(dtype, x, resolve_row(x, index)) if x.size else x)[0, ...]
                for dtype, x in zip(xs_dtypes, xs, strict=True)
            ]
            results = self.evaluate_jaxpr(body, consts + carry + rows)
            ys = [
                indexer.emit_scatter(dtype, y, resolve_row(y, index), row, "") if y.size else y
                for dtype, y, row in zip(
                    dtypes[carry_count:], ys, results[carry_count:], strict=True
                )
            ]
            return [np.array(rules["add"](count, ONE)), *results[:carry_count], *ys]

        state = [np.array(ZERO), *args[len(consts) : xs_start]]
        state += [np.full(outvar.aval.shape, ZERO) for outvar in equation.outvars[carry_count:]]
        if params["unroll"] >= length or not params["unroll"]:
            return functools.reduce(lambda state, _: run_iteration(state), range(length), state)[1:]

        def has_iterations(state: Arrays) -> int:
            return rules["lt"](state[0].item(), graph.make_constant("int32", length))

        return self._emit_loop(state, ["int32", *dtypes], has_iterations, run_iteration)[1:]

    def _lower_cond(self, equation: Equation, args: Arrays, first_index: int) -> Arrays:
        """Tests for each branch from `first_index` on in turn."""
        graph, branches = self.graph, equation.params["branches"]
        if first_index == len(branches) - 1:
            return self.evaluate_jaxpr(branches[first_index], args[1:])
        index = graph.make_constant("int32", first_index)
        condition = self.get_rules("int32")["eq"](args[0].item(), index)
        arms = (
            lambda: self.evaluate_jaxpr(branches[first_index], args[1:]),
            lambda: self._lower_cond(equation, args, first_index + 1),
        )
        if condition in (ONE, ZERO):
            return arms[condition == ZERO]()
        return self._emit_branch(condition, arms, _get_dtypes(equation.outvars))

    def _emit_loop(
        self,
        initial_carry: Arrays,
        dtypes: list[DType],
        condition: Callable[[Arrays], int],
        body: Callable[[Arrays], Arrays],
    ) -> Arrays:
        """Omits elements that are always zero, such as a planar model's third axis."""
        graph = self.graph
        groups = [
            _Variables(graph, dtype, values, is_varying=(values != ZERO) | (dtype[0] != "f"))
            for dtype, values in zip(dtypes, initial_carry, strict=True)
        ]
        while True:  # Widens the variables to a fixed point.
            blocks: tuple[Block, Block] = ([], [])
            with graph.open_block(blocks[0]):
                for group in groups:
                    group.create_nodes()
                carry = [group.unpack_values(group.nodes) for group in groups]
                is_active = condition(carry)
                with graph.open_block(blocks[1]):
                    next_carry = body(carry)
                    pairs = list(zip(groups, next_carry, strict=True))
                    if not sum(group.widen_to_hold(values, graph.depth) for group, values in pairs):
                        next_values = _pack_arrays(groups, next_carry)
                        break
        sources = (_pack_arrays(groups, initial_carry), next_values)
        return self._emit_region("loop", is_active, blocks, groups, sources)

    def _emit_branch(
        self, condition: int, arms: Sequence[Callable[[], Arrays]], dtypes: list[DType]
    ) -> Arrays:
        graph, results, sources = self.graph, [], []
        blocks: tuple[Block, Block] = ([], [])
        for block, arm in zip(blocks, arms, strict=True):
            with graph.open_block(block):
                results.append(arm())
        groups = []
        for dtype, on_true, on_false in zip(dtypes, *results, strict=True):
            groups.append(_Variables(graph, dtype, on_true, is_varying=on_true != on_false))
            for values in (on_true, on_false):
                groups[-1].widen_to_hold(values, graph.depth + 1)
            groups[-1].create_nodes()
        for block, arm_results in zip(blocks, results, strict=True):
            with graph.open_block(block):
                sources.append(_pack_arrays(groups, arm_results))
        return self._emit_region("branch", condition, blocks, groups, sources)

    def _emit_region(
        self,
        operation: str,
        condition: int,
        blocks: tuple[Block, Block],
        groups: list[_Variables],
        sources: Sequence[list[int]],
    ) -> Arrays:
        """Returns the results of a loop or a branch. `sources` has its variables' two operands."""
        graph, variables = self.graph, tuple(node for group in groups for node in group.nodes)
        for variable, operands in zip(variables, zip(*sources, strict=True), strict=True):
            graph.nodes[variable] = graph.nodes[variable]._replace(operands=operands)
            if operands[0] in graph.array_sizes:
                graph.array_sizes[variable] = graph.array_sizes[operands[0]]
        region = graph.add_node(Node(operation, "bool", (condition,), Region(blocks, variables)))

        def emit_result(variable: int) -> int:
            return graph.add_node(Node("result", graph.nodes[variable].dtype, (region, variable)))

        return [group.unpack_values(list(map(emit_result, group.nodes))) for group in groups]


def _pack_arrays(groups: Sequence[_Variables], values: Arrays) -> list[int]:
    return [
        x for group, array in zip(groups, values, strict=True) for x in group.pack_values(array)
    ]


def _get_dtypes(atoms: Sequence[Any]) -> list[DType]:
    return [get_dtype_name(atom.aval.dtype) for atom in atoms]
