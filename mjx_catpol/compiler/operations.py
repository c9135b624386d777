"""The operations of a scalar graph, defined by their NumPy equivalents."""

from collections.abc import Callable
from typing import Any

import numpy as np

# The name of a NumPy dtype. Its first letter is its kind: b, f, i or u.
type DType = str

# Each takes `(a, b, on_true, on_false)`.
COMPARISONS: dict[str, np.ufunc] = {
    "if_less": np.less,
    "if_less_equal": np.less_equal,
    "if_equal": np.equal,
}


def _compute_erf_inv(x: np.ndarray) -> np.ndarray:
    from scipy.special import erfinv  # Slow to import.

    return erfinv(x)


# Named after the primitives of `jax.lax`. Only `min` and `max` also take integers.
MATH_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "div": np.divide,
    "rem": np.fmod,
    "pow": np.power,
    "atan2": np.arctan2,
    "min": np.minimum,
    "max": np.maximum,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "erf_inv": _compute_erf_inv,
}


def _view_as(kind: str, x: np.ndarray) -> np.ndarray:
    return x.view(f"{kind}{x.itemsize}")


def _count_leading_zeros(x: np.ndarray) -> np.ndarray:
    bits = _view_as("u", x)
    for shift in (1, 2, 4, 8, 16, 32):
        bits = bits | bits >> shift
    return np.bitwise_count(~bits)


# Also named after primitives.
BIT_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shift_left": np.left_shift,
    "shift_right_logical": lambda a, b: _view_as("u", a) >> _view_as("u", b),
    "shift_right_arithmetic": lambda a, b: _view_as("i", a) >> _view_as("i", b),
    "population_count": lambda x: np.bitwise_count(_view_as("u", x)),
    "clz": _count_leading_zeros,
}

_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "quotient": lambda a, b: (a - np.fmod(a, b)) // b,  # Of integers, rounded toward zero.
    "convert": lambda x: x,
    **MATH_FUNCTIONS,
    **BIT_FUNCTIONS,
}


def apply_operation(name: str, dtype: DType, operand_dtype: DType, *operands: Any) -> np.ndarray:
    """Returns the result of an operation on numbers or arrays, as `dtype`."""
    if name in COMPARISONS:
        a, b = (np.asarray(x, operand_dtype) for x in operands[:2])
        return np.where(COMPARISONS[name](a, b), *(np.asarray(x, dtype) for x in operands[2:]))
    arrays = [np.asarray(x, operand_dtype) for x in operands]
    if name == "bitcast":
        return arrays[0].view(dtype)
    if name == "truncate":  # From a float to an integer, with saturation.
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        x = np.where(np.isnan(arrays[0]), 0, np.maximum(arrays[0], low))
        return np.where(x >= high, np.asarray(high, dtype), x.astype(dtype))
    return _FUNCTIONS[name](*arrays).astype(dtype, copy=False)
