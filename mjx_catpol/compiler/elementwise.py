"""Lowers JAX's elementwise primitives to operations of a scalar graph."""

import functools
import math
from collections.abc import Callable

import numpy as np

from mjx_catpol.compiler.graph import ONE, ZERO, Graph
from mjx_catpol.compiler.operations import BIT_FUNCTIONS, MATH_FUNCTIONS, DType

type Rules = dict[str, Callable[..., int]]


def make_elementwise_rules(graph: Graph, dtype: DType) -> Rules:
    """Returns each primitive that takes operands of `dtype`, as a function of their values."""
    less, less_equal, equal = (
        functools.partial(graph.emit_comparison, name, dtype, "bool")
        for name in ("if_less", "if_less_equal", "if_equal")
    )
    rules: Rules = {
        "lt": lambda a, b: less(a, b, ONE, ZERO),
        "gt": lambda a, b: less(b, a, ONE, ZERO),
        "le": lambda a, b: less_equal(a, b, ONE, ZERO),
        "ge": lambda a, b: less_equal(b, a, ONE, ZERO),
        "eq": lambda a, b: equal(a, b, ONE, ZERO),
        "ne": lambda a, b: equal(a, b, ZERO, ONE),
        "select": functools.partial(graph.emit_select, dtype),
    }
    if dtype == "bool":
        return rules | _make_logical_rules(rules["select"])
    if_less = functools.partial(graph.emit_comparison, "if_less", dtype, dtype)
    rules |= {
        "neg": functools.partial(graph.emit_neg, dtype),
        "add": functools.partial(graph.emit_add, dtype),
        "sub": functools.partial(graph.emit_sub, dtype),
        "mul": functools.partial(graph.emit_mul, dtype),
        "square": lambda a: graph.emit_mul(dtype, a, a),
        "min": functools.partial(graph.emit_call, "min", dtype),
        "max": functools.partial(graph.emit_call, "max", dtype),
        "clamp": lambda low, a, high: rules["min"](rules["max"](a, low), high),
        "sign": lambda a: if_less(a, ZERO, rules["neg"](ONE), if_less(ZERO, a, ONE, a)),
    }
    make_rules = _make_float_rules if dtype[0] == "f" else _make_integer_rules
    return rules | make_rules(graph, dtype, rules)


def emit_conversion(graph: Graph, source: DType, target: DType, value: int) -> int:
    """Returns `value` converted from `source` to `target`. Floats saturate, as in XLA."""
    if source == target:
        return value
    if source == "bool":
        return graph.emit_select(target, value, ONE, ZERO)
    if target == "bool":
        return graph.emit_comparison("if_equal", source, target, value, ZERO, ZERO, ONE)
    if source[0] != "f" or target[0] == "f":
        return graph.emit_call("convert", target, value, operand_dtype=source)
    if np.dtype(target).itemsize >= 4:
        return graph.emit_call("truncate", target, value, operand_dtype=source)
    # A GPU saturates only to 32 or 64 bits.
    value = emit_conversion(graph, source, "int32", value)
    for name, bound in (("max", np.iinfo(target).min), ("min", np.iinfo(target).max)):
        value = graph.emit_call(name, "int32", value, graph.make_constant("int32", bound))
    return emit_conversion(graph, "int32", target, value)


def _make_logical_rules(select: Callable[..., int]) -> Rules:
    rules: Rules = {
        "and": lambda a, b: select(a, b, ZERO),
        "or": lambda a, b: select(a, ONE, b),
        "xor": lambda a, b: select(a, select(b, ZERO, ONE), b),
        "not": lambda a: select(a, ZERO, ONE),
    }
    return rules | {"min": rules["and"], "max": rules["or"]}


def _make_float_rules(graph: Graph, dtype: DType, rules: Rules) -> Rules:
    calls = {name: functools.partial(graph.emit_call, name, dtype) for name in MATH_FUNCTIONS}

    def emit_div(a: int, b: int) -> int:
        if a == ZERO and graph.folds_zeros and b != ZERO:
            return ZERO
        if graph.get_constant(b):  # As in XLA.
            return rules["mul"](a, calls["div"](ONE, b))
        return calls["div"](a, b)

    def emit_pow(a: int, b: int) -> int:
        if (exponent := graph.get_constant(b)) in (1, 2):
            return rules["mul"](a, a if exponent == 2 else ONE)
        return calls["pow"](a, b)

    def make_extremum(name: str, identity: float) -> Callable[[int, int], int]:
        def emit_extremum(a: int, b: int) -> int:
            a, b = (b, a) if graph.get_constant(b) is None else (a, b)  # A constant goes last.
            if graph.get_constant(b) == identity:
                return a
            extremum = calls[name](a, b)
            if graph.folds_zeros or graph.get_constant(b):
                return extremum
            # Of two zeros, the sum is -0 only if both are.
            neg, add = rules["neg"], rules["add"]
            zero = add(a, b) if name == "max" else neg(add(neg(a), neg(b)))
            are_zeros = rules["select"](rules["eq"](b, ZERO), zero, extremum)
            return rules["select"](rules["eq"](a, ZERO), are_zeros, extremum)

        return emit_extremum

    infinity = graph.make_constant(dtype, math.inf)
    rules |= {"min": make_extremum("min", math.inf), "max": make_extremum("max", -math.inf)}
    return {name: rules.get(name, call) for name, call in calls.items()} | {
        "div": emit_div,
        "pow": emit_pow,
        "is_finite": lambda a: rules["lt"](calls["abs"](a), infinity),
        "logistic": lambda a: emit_div(ONE, rules["add"](ONE, calls["exp"](rules["neg"](a)))),
    }


def _make_integer_rules(graph: Graph, dtype: DType, rules: Rules) -> Rules:
    calls = {name: functools.partial(graph.emit_call, name, dtype) for name in BIT_FUNCTIONS}
    select, all_ones = rules["select"], rules["neg"](ONE)

    def emit_div(a: int, b: int) -> int:
        """Returns XLA's results for the divisors 0 and -1, on which a CPU can trap."""
        is_zero = rules["eq"](b, ZERO)
        is_minus_one = rules["eq"](b, all_ones) if dtype[0] == "i" else ZERO
        divisor = select(is_zero, ONE, select(is_minus_one, ONE, b))
        quotient = graph.emit_call("quotient", dtype, a, divisor)
        return select(is_zero, all_ones, select(is_minus_one, rules["neg"](a), quotient))

    return {
        **calls,
        "not": lambda a: calls["xor"](a, all_ones),
        "abs": lambda a: rules["max"](a, rules["neg"](a)),
        "div": emit_div,
        "rem": lambda a, b: rules["sub"](a, rules["mul"](emit_div(a, b), b)),
    }
