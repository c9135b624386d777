"""Compiles a kernel with Mosaic GPU, which is part of JAX and targets Hopper.

Every value is a float here, and a thread has no arrays.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mosaic
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, memref, scf
from jax.extend.mlir.dialects import math as math_dialect
from jax.interpreters import mlir
from jaxlib.mlir.dialects import gpu

from mjx_catpol.compiler.graph import Block, Node
from mjx_catpol.compiler.kernel.evaluation import Evaluator
from mjx_catpol.compiler.kernel.executable import Executable
from mjx_catpol.compiler.kernel.interpreter import KernelInterpreter
from mjx_catpol.compiler.kernel.program import KernelProgram, build_program
from mjx_catpol.compiler.operations import DType

_BLOCK_SIZE = 32  # One warp, so that a small batch is distributed over many multiprocessors.
_CONTRACT = arith.FastMathFlags.contract  # Fused multiply-add, and no other fast math.
_PREDICATE = arith.CmpFPredicate
_MATH_NAMES = "sqrt floor exp log log1p sin cos tanh asin acos asinh atan2"


def _make_comparison(predicate: Any) -> Callable[..., Any]:
    return lambda a, b, *results: arith.select(arith.cmpf(predicate, a, b), *results)


def _make_extremum(predicate: Any) -> Callable[..., Any]:
    select_nan = _make_comparison(_PREDICATE.UNO)
    return lambda a, b: select_nan(b, b, b, _make_comparison(predicate)(a, b, b, a))


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: arith.addf(a, b, fastmath=_CONTRACT),
    "sub": arith.subf,
    "mul": lambda a, b: arith.mulf(a, b, fastmath=_CONTRACT),
    "div": arith.divf,
    "rem": arith.remf,
    "pow": math_dialect.powf,
    "rsqrt": lambda a: arith.divf(mosaic.c(1.0, a.type), math_dialect.sqrt(a)),
    "abs": math_dialect.absf,
    "min": _make_extremum(_PREDICATE.OGE),
    "max": _make_extremum(_PREDICATE.OLE),
    "convert": lambda a: a,
    "if_less": _make_comparison(_PREDICATE.OLT),
    "if_less_equal": _make_comparison(_PREDICATE.OLE),
    "if_equal": _make_comparison(_PREDICATE.OEQ),
    **{name: getattr(math_dialect, name) for name in _MATH_NAMES.split()},
}


class _Interpreter(KernelInterpreter):
    max_select_count = math.inf


def build_executable(name: str, closed_jaxpr: Any) -> Executable:
    """Returns the kernel of a function of one example.

    Raises:
      UnsupportedProgramError: It has an operation that this back end lacks.
    """
    program = build_program(closed_jaxpr, (), _Interpreter)
    operations = {*_OPERATIONS, "loop", "branch", "variable", "result"}
    program.graph.require_float_operations(program.output_values, operations)

    def launch_kernel(batch_size: int, output_types: Any, _: Any, *inputs: Any) -> list[jax.Array]:
        rows = jnp.concatenate([x.T.astype(float) for x in inputs])
        padded = jnp.pad(rows, ((0, 0), (0, -batch_size % _BLOCK_SIZE)), "edge")
        output_shape = (len(program.output_values), padded.shape[1])
        with mlir.make_ir_context(), ir.Location.unknown():
            launch = mosaic.as_gpu_kernel(
                lambda _, source, target, __: _Emitter(program, source).emit_thread(target),
                grid=(padded.shape[1] // _BLOCK_SIZE, 1, 1),
                block=(_BLOCK_SIZE, 1, 1),
                in_shape=jax.ShapeDtypeStruct(padded.shape, rows.dtype),
                out_shape=jax.ShapeDtypeStruct(output_shape, rows.dtype),
                smem_scratch_shape=(),
                kernel_name=name,
            )
        split_indices = np.cumsum([output.shape[1] for output in output_types])[:-1]
        parts = jnp.split(launch(padded)[:, :batch_size].T, split_indices, 1)
        return [x.astype(output.dtype) for x, output in zip(parts, output_types, strict=True)]

    return Executable(name, program, source="", launch=launch_kernel)


def _make_index(number: int) -> Any:
    return mosaic.c(number, ir.IndexType.get())


class _Emitter(Evaluator):
    def __init__(self, program: KernelProgram, source: Any) -> None:
        super().__init__(program.graph, program.output_values)
        self._program, self._source, self._type = program, source, source.type.element_type
        block, thread = gpu.block_id(gpu.Dimension.x), gpu.thread_id(gpu.Dimension.x)
        self._column = arith.addi(arith.muli(block, _make_index(_BLOCK_SIZE)), thread)

    def emit_thread(self, target: Any) -> None:
        row = 0
        for buffer in self._program.inputs.values():
            rows = range(row, row := row + self.graph.array_sizes[buffer])
            self.scope[buffer] = [memref.load(self._source, self._get_address(i)) for i in rows]
        self.evaluate_block(self.graph.root_block)
        for row, value in enumerate(self._program.output_values):
            memref.store(self.read_value(value), target, self._get_address(row))

    def _get_address(self, row: int) -> list[Any]:
        return [_make_index(row), self._column]

    def make_constant(self, dtype: DType, number: float) -> Any:
        return mosaic.c(float(number), self._type)

    def negate_result(self, result: Any) -> Any:
        return arith.negf(result)

    def read_element(self, buffer: list[Any], position: int) -> Any:
        return buffer[position]

    def evaluate_node(self, index: int, node: Node, operands: list[Any]) -> Any:
        return _OPERATIONS[node.operation](*operands)

    def evaluate_loop(self, condition: int, blocks: Sequence[Block], variables: list[int]) -> None:
        types = [self._type] * len(variables)
        op = scf.WhileOp(types, self.read_sources(variables, 0))
        with ir.InsertionPoint(region := op.before.blocks.append(*types)):
            self.scope.update(zip(variables, region.arguments, strict=True))
            self.evaluate_block(blocks[0])
            zero = self.make_constant("float32", 0)
            is_active = arith.cmpf(_PREDICATE.OLT, zero, self.read_value(condition))
            scf.condition(is_active, list(region.arguments))
        with ir.InsertionPoint(region := op.after.blocks.append(*types)):
            self.scope.update(zip(variables, region.arguments, strict=True))
            for block in blocks:  # The results of the first region are not visible here.
                self.evaluate_block(block)
            scf.yield_(self.read_sources(variables, 1))
        self.scope.update(zip(variables, op.results, strict=True))

    def evaluate_branch(
        self, condition: int, blocks: Sequence[Block], variables: list[int]
    ) -> None:
        zero, types = self.make_constant("float32", 0), [self._type] * len(variables)
        is_taken = arith.cmpf(_PREDICATE.OLT, zero, self.read_value(condition))
        op = scf.IfOp(is_taken, types, has_else=True)  # type: ignore[call-arg]
        for position, region in enumerate((op.then_block, op.else_block)):
            with ir.InsertionPoint(region):
                self.evaluate_block(blocks[position])
                scf.yield_(self.read_sources(variables, position))
        self.scope.update(zip(variables, op.results, strict=True))
