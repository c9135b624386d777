"""Lowers the rest of what only a kernel has: tables, random numbers and nested kernels."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.extend.random
import numpy as np

from mjx_catpol.compiler.graph import UnsupportedProgramError, map_elements
from mjx_catpol.compiler.kernel.control_flow import ControlFlowInterpreter
from mjx_catpol.compiler.scalarize import Arrays, Equation, get_dtype_name

KERNEL_PRIMITIVE_NAME = "scalar_kernel"
# A larger kernel takes longer to compile than it is likely to save.
_MAX_NODE_COUNT = 2_000_000
# A larger constant, such as a texture, stays in memory and is not folded.
_MAX_FOLDED_SIZE = 1 << 15
# Threefry-2x32, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
_THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_THREEFRY_PARITY = 0x1BD11BDA


class KernelInterpreter(ControlFlowInterpreter):
    """Lowers the jaxpr of one thread into `graph`."""

    def make_constants(self, array: Any) -> np.ndarray:
        if np.size(array) <= _MAX_FOLDED_SIZE:
            return super().make_constants(array)
        table = self.graph.intern_table(np.asarray(array, get_dtype_name(array.dtype)))
        return self.graph.get_elements(table).reshape(array.shape)

    def apply_equation(self, equation: Equation, args: Arrays) -> Any:
        name, params = equation.primitive.name, equation.params
        if len(self.graph.nodes) - self.graph.element_count > _MAX_NODE_COUNT:
            raise UnsupportedProgramError(f"it has over {_MAX_NODE_COUNT} scalar operations")
        if name == KERNEL_PRIMITIVE_NAME:
            kernel = params["kernel"]
            if params["batch_ndim"] or kernel.grid_shape:
                evaluate = functools.partial(kernel.evaluate_with_vmap, params["batch_ndim"])
                return self._evaluate_function(evaluate, args, [x.aval for x in equation.invars])
            return self.evaluate_jaxpr(kernel.closed_jaxpr, args)
        if name == "threefry2x32":
            words = np.frompyfunc(self._emit_threefry, 4, 2)(*args)
            return [np.asarray(word, int) for word in words]
        if name in (
            "random_wrap",
            "random_unwrap",
            "random_split",
            "random_bits",
            "random_fold_in",
        ):
            if len(equation.outvars) > 1:
                raise UnsupportedProgramError("several streams of random bits are not supported")
            result = self._lower_random(equation, args)
            return [result] if equation.primitive.multiple_results else result
        return super().apply_equation(equation, args)

    def _evaluate_function(self, function: Callable[..., Any], args: Arrays, avals: Any) -> Arrays:
        return self.evaluate_jaxpr(jax.make_jaxpr(function)(*avals), args)

    def _lower_random(self, equation: Equation, args: Arrays) -> np.ndarray:
        """Lowers a primitive on keys through JAX's implementation, which takes their words."""
        name, params = equation.primitive.name, equation.params
        get_dtype_name(equation.outvars[0].aval.dtype)  # Rejects generators other than Threefry.
        if name == "random_wrap":
            return self._pack_keys(args[0])
        words = self._unpack_keys(args[0])
        if name == "random_unwrap":
            return words
        impl = jax.extend.random.threefry_prng_impl
        functions: dict[str, Callable[..., jax.Array]] = {
            "random_split": lambda key: impl.split(key, params["shape"]),
            "random_bits": lambda key: impl.random_bits(key, params["bit_width"], params["shape"]),
            "random_fold_in": impl.fold_in,
        }
        shape = np.broadcast_shapes(*(arg.shape for arg in args))
        operands = [np.broadcast_to(words, (*shape, 2))]
        operands += [np.broadcast_to(arg, shape) for arg in args[1:]]
        function = functools.reduce(lambda f, _: jax.vmap(f), shape, functions[name])
        avals = [jax.ShapeDtypeStruct(operand.shape, np.uint32) for operand in operands]
        (result,) = self._evaluate_function(function, operands, avals)
        return result if name == "random_bits" else self._pack_keys(result)

    def _pack_keys(self, words: np.ndarray) -> np.ndarray:
        rules, shift = self.get_rules("uint64"), self.graph.make_constant("uint64", 32)
        high, low = np.moveaxis(self.convert_values(words, "uint32", "uint64"), -1, 0)
        return map_elements(rules["or"], map_elements(rules["shift_left"], high, shift), low)

    def _unpack_keys(self, keys: np.ndarray) -> np.ndarray:
        rules, shift = self.get_rules("uint64"), self.graph.make_constant("uint64", 32)
        high = map_elements(rules["shift_right_logical"], keys, shift)
        return self.convert_values(np.stack([high, keys], -1), "uint64", "uint32")

    def _emit_threefry(self, key0: int, key1: int, x0: int, x1: int) -> tuple[int, int]:
        rules = self.get_rules("uint32")
        add, xor = rules["add"], rules["xor"]
        make_constant = functools.partial(self.graph.make_constant, "uint32")
        keys = (key0, key1, xor(xor(key0, key1), make_constant(_THREEFRY_PARITY)))
        x0, x1 = add(x0, key0), add(x1, key1)
        for group in range(1, 6):
            for rotation in _THREEFRY_ROTATIONS[(group - 1) % 2]:
                x0 = add(x0, x1)
                left = rules["shift_left"](x1, make_constant(rotation))
                right = rules["shift_right_logical"](x1, make_constant(32 - rotation))
                x1 = xor(x0, rules["or"](left, right))
            x0 = add(x0, keys[group % 3])
            x1 = add(x1, add(keys[(group + 1) % 3], make_constant(group)))
        return x0, x1
