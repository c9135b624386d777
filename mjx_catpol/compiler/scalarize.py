"""Lowers a jaxpr to a scalar graph, by interpreting it over arrays of the graph's values."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.extend.core
import numpy as np
from jax.extend import source_info_util

from mjx_catpol.compiler.elementwise import emit_conversion, make_elementwise_rules
from mjx_catpol.compiler.graph import (
    NEGATIVE_ZERO,
    ONE,
    ZERO,
    Graph,
    Node,
    UnsupportedProgramError,
    map_elements,
)
from mjx_catpol.compiler.indexing import Indexer
from mjx_catpol.compiler.operations import DType

type Equation = Any  # A `JaxprEqn`, whose declared avals have no shape or dtype.
type Arrays = list[np.ndarray]

_FOLD_ZEROS_SCOPE = "fold_zeros"
# Each primitive that calls a jaxpr, and the parameter that holds it.
_CALL_PARAMETERS = {
    "jit": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}
# The elementwise primitive of each reduction, and its identity for an empty axis.
_REDUCTIONS = {
    "reduce_sum": ("add", ZERO),
    "reduce_prod": ("mul", ONE),
    "reduce_and": ("and", ONE),
    "reduce_or": ("or", ZERO),
    "reduce_min": ("min", ZERO),
    "reduce_max": ("max", ZERO),
}
_CUMULATIVE_REDUCTIONS = {"cumsum": "add", "cumprod": "mul", "cummin": "min", "cummax": "max"}
_SCATTERS = ("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")


@contextlib.contextmanager
def fold_zeros() -> Iterator[None]:
    """Lets the compiler treat the constant zeros of the code inside as a sparse matrix does.

    There, `0 * x`, `0 / x` and `x - x` are 0 even if `x` is not finite, and the sign of a zero is
    arbitrary. This removes most of the arithmetic of a planar model. It is also a decorator.
    """
    with jax.named_scope(_FOLD_ZEROS_SCOPE):
        yield


@functools.cache
def get_dtype_name(dtype: Any) -> DType:
    """Returns the graph's dtype for a JAX dtype. A PRNG key's two words are packed in a uint64."""
    if str(dtype) == "key<fry>":
        return "uint64"
    if not jax.dtypes.issubdtype(dtype, jax.dtypes.extended):
        dtype = np.dtype(dtype)
        if dtype.kind in "biu" or dtype in (np.float32, np.float64):
            return dtype.name
    raise UnsupportedProgramError(f"the dtype {dtype} is not supported")


def _broadcast_in_dim(x: np.ndarray, shape: Any, broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _slice_array(x: np.ndarray, start_indices: Any, limit_indices: Any, strides: Any) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _pad_array(x: np.ndarray, padding_value: np.ndarray, padding_config: Any) -> np.ndarray:
    if any(low < 0 or high < 0 or interior for low, high, interior in padding_config):
        raise UnsupportedProgramError("negative or interior padding is not supported")
    return np.pad(x, [config[:2] for config in padding_config], constant_values=padding_value)


# Primitives that add no nodes to the graph. They take the parameters of `jax.lax`.
_STRUCTURAL_RULES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast_in_dim,
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "copy": lambda x: x,
    "optimization_barrier": lambda *xs: xs,
    "pad": _pad_array,
    "pvary": lambda x, **_: x,
    "reshape": lambda x, new_sizes, dimensions, **_: (
        x if dimensions is None else x.transpose(dimensions)
    ).reshape(new_sizes),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "slice": _slice_array,
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "stop_gradient": lambda x: x,
    "tile": lambda x, reps: np.tile(x, reps),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "unstack": lambda x, axis: list(np.moveaxis(x, axis, 0)),
}


class Interpreter:
    """Lowers straight-line jaxprs into `graph`."""

    max_select_count: float = math.inf  # See `Indexer`.

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.get_rules = functools.cache(functools.partial(make_elementwise_rules, graph))
        self.indexer = Indexer(graph, self.get_rules, self.max_select_count)

    def evaluate_jaxpr(self, closed_jaxpr: Any, inputs: Sequence[np.ndarray]) -> Arrays:
        """Returns an array of values for each output of `closed_jaxpr`.

        Raises:
          UnsupportedProgramError: A primitive without a rule has operands that are not constant.
        """
        jaxpr, graph = closed_jaxpr.jaxpr, self.graph
        scope = dict(zip(jaxpr.invars, inputs, strict=True))
        scope |= zip(jaxpr.constvars, map(self.make_constants, closed_jaxpr.consts), strict=True)

        def read_atom(atom: Any) -> np.ndarray:
            aval = atom.aval
            if isinstance(atom, jax.extend.core.Literal):
                return self.make_constants(np.asarray(atom.val, aval.dtype))
            return scope[atom]

        caller_folds_zeros = graph.folds_zeros
        for equation in _find_live_equations(jaxpr):
            name_stack = equation.source_info.name_stack
            graph.folds_zeros = caller_folds_zeros or _FOLD_ZEROS_SCOPE in str(name_stack)
            args = [read_atom(atom) for atom in equation.invars]
            if graph.folds_zeros and not caller_folds_zeros:
                args = [np.where(values == NEGATIVE_ZERO, ZERO, values) for values in args]
            try:
                results = self.apply_equation(equation, args)
            except UnsupportedProgramError as error:
                error.source = error.source or source_info_util.summarize(equation.source_info)
                raise
            results = results if equation.primitive.multiple_results else [results]
            scope |= zip(equation.outvars, map(np.asarray, results), strict=True)
        graph.folds_zeros = caller_folds_zeros
        return [read_atom(atom) for atom in jaxpr.outvars]

    def apply_equation(self, equation: Equation, args: Arrays) -> Any:
        """Returns the values of the result, or a list if the primitive has multiple results."""
        name, params, graph = equation.primitive.name, equation.params, self.graph
        if name in _CALL_PARAMETERS:
            return self.evaluate_jaxpr(params[_CALL_PARAMETERS[name]], args)
        if name in _STRUCTURAL_RULES:
            return _STRUCTURAL_RULES[name](*args, **params)
        if name == "platform_index":  # Selects the default of `jax.lax.platform_dependent`.
            return np.array(graph.make_constant("int32", len(params["platforms"]) - 1))
        if name == "cond" and (index := graph.get_constant(args[0].item())) is not None:
            return self.evaluate_jaxpr(params["branches"][int(index)], args[1:])
        if equation.primitive.multiple_results:
            return self._fold_constants(equation, args)
        shape, dtype = (
            equation.outvars[0].aval.shape,
            get_dtype_name(equation.outvars[0].aval.dtype),
        )
        if not math.prod(shape):
            return np.zeros(shape, int)
        if name == "iota":
            return self.make_constants(np.indices(shape)[params["dimension"]].astype(dtype))
        if name == "empty":
            return np.full(shape, graph.intern_node(Node("undefined", dtype), 0, is_placed=False))
        dtypes = [get_dtype_name(atom.aval.dtype) for atom in equation.invars]
        for lower in (self._lower_elementwise, self._lower_reduction, self._lower_indexing):
            if args and (result := lower(equation, args, dtypes, dtype)) is not None:
                return result
        return self._fold_constants(equation, args)

    def make_constants(self, array: Any) -> np.ndarray:
        """Returns the values of a concrete array."""
        if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended):
            raise UnsupportedProgramError(f"a constant of dtype {array.dtype} is not supported")
        array = np.asarray(array)
        make_constant = functools.partial(self.graph.make_constant, get_dtype_name(array.dtype))
        return np.array(list(map(make_constant, array.ravel().tolist())), int).reshape(array.shape)

    def convert_values(self, values: np.ndarray, source: DType, target: DType) -> np.ndarray:
        """Returns `values` converted from the dtype `source` to `target`."""
        if source == target:
            return values
        return map_elements(functools.partial(emit_conversion, self.graph, source, target), values)

    def _lower_elementwise(
        self, equation: Equation, args: Arrays, dtypes: list[DType], dtype: DType
    ) -> np.ndarray | None:
        name, params, graph = equation.primitive.name, equation.params, self.graph
        rules = self.get_rules(dtypes[0])
        if name == "convert_element_type":
            return self.convert_values(args[0], dtypes[0], dtype)
        if name == "bitcast_convert_type" and args[0].shape == equation.outvars[0].aval.shape:
            bitcast = functools.partial(graph.emit_call, "bitcast", dtype, operand_dtype=dtypes[0])
            return map_elements(bitcast, args[0])
        if name == "select_n":
            index, result, *cases = args
            for i, case in enumerate(cases, 1):
                mask = index
                if dtypes[0] != "bool":
                    mask = map_elements(rules["ge"], index, graph.make_constant(dtypes[0], i))
                result = map_elements(self.get_rules(dtype)["select"], mask, case, result)
            return result
        if name == "integer_pow":
            power = np.full(args[0].shape, ONE)
            for bit in f"{abs(params['y']):b}":  # Square and multiply.
                power = map_elements(rules["square"], power)
                power = map_elements(rules["mul"], power, args[0]) if bit == "1" else power
            return power if params["y"] >= 0 else map_elements(rules["div"], ONE, power)
        if name == "pow":
            args = [args[0], self.convert_values(args[1], dtypes[1], dtype)]
        if params.get("rounding_method") == jax.lax.RoundingMethod.AWAY_FROM_ZERO:
            return None
        return map_elements(rules[name], *args) if name in rules else None

    def _lower_reduction(
        self, equation: Equation, args: Arrays, dtypes: list[DType], dtype: DType
    ) -> np.ndarray | None:
        name, params, rules = equation.primitive.name, equation.params, self.get_rules(dtype)
        if name == "dot_general" and dtype != "bool":
            lhs, rhs = map(self.convert_values, args, dtypes, [dtype] * 2)
            (lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch) = params["dimension_numbers"]
            shared_ndim = len(lhs_contracting) + len(lhs_batch)
            lhs = np.moveaxis(lhs, (*lhs_contracting, *lhs_batch), range(shared_ndim))
            rhs = np.moveaxis(rhs, (*rhs_contracting, *rhs_batch), range(shared_ndim))
            products = map_elements(
                rules["mul"],
                lhs.reshape(lhs.shape + (1,) * (rhs.ndim - shared_ndim)),
                np.expand_dims(rhs, tuple(range(shared_ndim, lhs.ndim))),
            )
            return _reduce_axes(rules["add"], ZERO, products, range(len(lhs_contracting)))
        if name in _REDUCTIONS:
            combiner, identity = _REDUCTIONS[name]
            return _reduce_axes(rules[combiner], identity, args[0], params["axes"])
        if name in _CUMULATIVE_REDUCTIONS:
            combine = functools.partial(map_elements, rules[_CUMULATIVE_REDUCTIONS[name]])
            step = -1 if params["reverse"] else 1
            totals = itertools.accumulate(np.moveaxis(args[0], params["axis"], 0)[::step], combine)
            return np.stack(list(totals)[::step], params["axis"])
        if name in ("argmin", "argmax"):
            rows = np.moveaxis(args[0], params["axes"][0], 0)
            return self._lower_arg_extremum(name.removeprefix("arg"), rows, dtypes[0], dtype)
        return None

    def _lower_arg_extremum(
        self, name: str, rows: Any, row_dtype: DType, index_dtype: DType
    ) -> np.ndarray:
        """Returns the index of the first row that is NaN, or that equals the "min" or "max"."""
        rules, select = self.get_rules(row_dtype), self.get_rules(index_dtype)["select"]
        extremum = _reduce_axes(rules[name], ZERO, rows, [0])
        result = np.full(extremum.shape, self.graph.make_constant(index_dtype, len(rows) - 1))
        for i in reversed(range(len(rows) - 1)):
            index = self.graph.make_constant(index_dtype, i)
            result = map_elements(
                select, map_elements(rules["eq"], rows[i], extremum), index, result
            )
            result = map_elements(
                select, map_elements(rules["ne"], rows[i], rows[i]), index, result
            )
        return result

    def _lower_indexing(
        self, equation: Equation, args: Arrays, dtypes: list[DType], dtype: DType
    ) -> np.ndarray | None:
        name, params, indexer = equation.primitive.name, equation.params, self.indexer
        operand, shape = args[0], equation.outvars[0].aval.shape
        if name == "gather":
            access = indexer.resolve_indices(operand, args[1], dtypes[1], shape, params)
            fill_value = self.make_constants(np.asarray(params["fill_value"] or 0, dtype)).item()
            return indexer.emit_gather(dtype, operand, access, fill_value)
        if name == "dynamic_slice":
            access = indexer.resolve_slice(operand, args[1:], dtypes[-1], shape)
            return indexer.emit_gather(dtype, operand, access)
        if name in _SCATTERS and (name != "scatter" or params["update_jaxpr"] is None):
            if not (updates := args[2]).size:
                return operand
            access = indexer.resolve_indices(operand, args[1], dtypes[1], updates.shape, params)
            return indexer.emit_scatter(dtype, operand, access, updates, name.partition("-")[2])
        if name == "dynamic_update_slice":
            if not (updates := args[1]).size:
                return operand
            access = indexer.resolve_slice(operand, args[2:], dtypes[-1], updates.shape)
            return indexer.emit_scatter(dtype, operand, access, updates, "")
        return None

    def _fold_constants(self, equation: Equation, args: Arrays) -> Any:
        """Evaluates a primitive that has no rule with JAX. Its operands must be constant."""
        operands = []
        for values, atom in zip(args, equation.invars, strict=True):
            numbers = [self.graph.get_constant(value) for value in values.ravel().tolist()]
            if None in numbers:
                name = equation.primitive.name
                raise UnsupportedProgramError(f"the primitive {name!r} is not supported")
            operands.append(np.array(numbers, atom.aval.dtype).reshape(values.shape))
        with jax.core.eval_context():
            results = equation.primitive.bind(*operands, **equation.params)
        return jax.tree.map(self.make_constants, results)


def _reduce_axes(
    combine: Callable[..., int], identity: int, x: np.ndarray, axes: Sequence[int]
) -> np.ndarray:
    x = np.moveaxis(x, axes, range(len(axes)))
    rows = x.reshape(math.prod(x.shape[: len(axes)]), *x.shape[len(axes) :])
    if not len(rows):
        return np.full(rows.shape[1:], identity)
    return np.asarray(functools.reduce(functools.partial(map_elements, combine), rows))


def _find_live_equations(jaxpr: Any) -> list[Equation]:
    """Returns the equations that the outputs of `jaxpr` depend on."""
    live_ids, equations = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if not live_ids.isdisjoint(map(id, equation.outvars)):
            live_ids.update(map(id, equation.invars))
            equations.append(equation)
    return equations[::-1]
