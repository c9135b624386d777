"""Generates the C function that one thread of a kernel runs, on a GPU or on the host.

Each target defines `DEVICE`, `TRUNCATE` and those of CUDA's functions that it lacks.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from mjx_catpol.compiler.graph import Block, Node
from mjx_catpol.compiler.kernel.aliasing import find_in_place_updates
from mjx_catpol.compiler.kernel.evaluation import Evaluator
from mjx_catpol.compiler.kernel.program import KernelProgram
from mjx_catpol.compiler.operations import MATH_FUNCTIONS, DType

_C_TYPES = {
    "bool": "bool",
    "float32": "float",
    "float64": "double",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
    "uint64": "unsigned long long",
}
_C_FUNCTION_NAMES = {"rem": "fmod", "abs": "fabs", "round": "rint", "erf_inv": "erfinv"}
_TEMPLATES = {
    "if_less": "{0} < {1} ? {2} : {3}",
    "if_less_equal": "{0} <= {1} ? {2} : {3}",
    "if_equal": "{0} == {1} ? {2} : {3}",
    "convert": "({type}){0}",
    "read": "({0} + {1})[{attribute}]",  # The constant becomes the load's immediate offset.
}
_FLOAT_TEMPLATES = {
    "add": "{0} + {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    # The order of the tests lets a compiler drop the second if the last operand is a constant.
    "min": "{0} >= {1} || {1} != {1} ? {1} : {0}",
    "max": "{0} <= {1} || {1} != {1} ? {1} : {0}",
}
# Unsigned arithmetic wraps around, as XLA's does. In C, signed overflow is undefined.
_INTEGER_TEMPLATES = {
    "add": "({wide}){0} + {1}",
    "sub": "({wide}){0} - {1}",
    "mul": "({wide}){0} * {1}",
    "quotient": "{0} / {1}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} < {1} ? {1} : {0}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "shift_left": "({unsigned}){1} < {bits} ? ({wide}){0} << {1} : 0",
    "shift_right_logical": "({unsigned}){1} < {bits} ? ({unsigned}){0} >> {1} : 0",
    "shift_right_arithmetic": "({signed}){0} >> (({unsigned}){1} < {bits} ? {1} : {bits} - 1)",
    "population_count": "__popc{suffix}(({unsigned}){0})",
    "clz": "__clz{suffix}(({unsigned}){0}) - (8 * sizeof({wide}) - {bits})",
    "truncate": "TRUNCATE({type}, {0}, {low}, {high})",
}


def get_parameters(program: KernelProgram) -> dict[str, str]:
    """Returns the name and the element type of each buffer that the kernel takes, in order.

    `limits` holds the batch size B, and a limit on the iterations of each loop. Inputs are
    [B, size], tables [size] and outputs [B, *grid_shape, size].
    """
    return {
        "limits": "const int",
        **{f"input_{dtype}": f"const {_C_TYPES[dtype]}" for dtype in program.inputs},
        **{f"table_{dtype}": f"const {_C_TYPES[dtype]}" for dtype in program.tables},
        **{f"output_{dtype}": _C_TYPES[dtype] for dtype in program.outputs},
    }


def format_parameters(program: KernelProgram) -> str:
    """Returns the C declarations of `get_parameters`."""
    parameters = get_parameters(program).items()
    return ", ".join(f"{c_type}* __restrict__ {name}" for name, c_type in parameters)


def generate_thread_function(program: KernelProgram) -> str:
    """Returns the source of `run_thread`, which takes a thread's index and then the buffers."""
    emitter = _Emitter(program)
    emitter.emit_prologue()
    emitter.evaluate_block(program.graph.root_block)
    for dtype, values in program.outputs.items():
        for i, value in enumerate(values.tolist()):
            emitter.add_line(f"output_{dtype}[{i}] = {emitter.read_value(value)};")
    signature = f"run_thread(unsigned long long thread, {format_parameters(program)})"
    return "\n".join([f"DEVICE void {signature} {{", *emitter.declarations, *emitter.lines, "}\n"])


class _Emitter(Evaluator):
    """Evaluates nodes to C expressions, and collects their statements."""

    def __init__(self, program: KernelProgram) -> None:
        super().__init__(program.graph, program.output_values)
        self.declarations: list[str] = []  # of arrays
        self.lines: list[str] = []
        self._program = program
        self._in_place_updates = find_in_place_updates(self)
        self._name_indices = itertools.count()
        self._indent = "  "

    def add_line(self, line: str) -> None:
        self.lines.append(self._indent + line)

    def emit_prologue(self) -> None:
        """Computes the thread's position, and moves the pointers there."""
        program, thread_count = self._program, self._program.threads_per_example
        self.add_line(f"const unsigned long long example = thread / {thread_count};")
        self.add_line(f"const unsigned lane = thread % {thread_count};")
        self.add_line("const int iteration_limit = limits[1];")
        self.add_line("if (example >= limits[0]) return;")
        position = "example"
        for axis, size in enumerate(program.grid_shape):
            tile_sizes, tile_counts = program.tile_shape, program.tile_counts
            tile_stride = math.prod(tile_counts[axis + 1 :]) * math.prod(tile_sizes)
            tile = f"lane / {tile_stride} % {tile_counts[axis]}"
            offset = f"lane / {math.prod(tile_sizes[axis + 1 :])} % {tile_sizes[axis]}"
            index = self._declare_value("int32", f"{tile} * {tile_sizes[axis]} + {offset}")
            self.add_line(f"if ({index} >= {size}) return;")
            self.scope[program.indices[axis]], position = index, f"({position} * {size} + {index})"
        for dtype, buffer in program.inputs.items():
            self.add_line(f"input_{dtype} += example * {self.graph.array_sizes[buffer]};")
            self.scope[buffer] = f"input_{dtype}"
        for dtype, values in program.outputs.items():
            self.add_line(f"output_{dtype} += {position} * {len(values)};")
        for dtype, tables in program.tables.items():
            starts = itertools.accumulate(map(len, tables.values()), initial=0)
            self.scope.update(zip(tables, (f"(table_{dtype} + {i})" for i in starts), strict=False))

    def make_constant(self, dtype: DType, number: float) -> str:
        if dtype[0] == "f":
            suffix = "f" if dtype == "float32" else ""
            if not math.isfinite(number):  # NVRTC has no <math.h>, which has NAN and INFINITY.
                return f"({0.0 if math.isnan(number) else np.sign(number)}{suffix} / 0.0{suffix})"
            return f"({np.dtype(dtype).type(number)!s}{suffix})"
        if dtype == "int32" and abs(number) < 2**31:
            return f"({number})"
        return f"(({_C_TYPES[dtype]}){int(number) % 2**64}ull)"

    def negate_result(self, result: str) -> str:
        return f"(-{result})"

    def read_element(self, buffer: str, position: int) -> str:
        return f"{buffer}[{position}]"

    def evaluate_node(self, index: int, node: Node, operands: list[str]) -> str:
        if node.operation == "array":
            return self._emit_array(index, operands)
        if node.operation == "write":
            array = self._acquire_array(index, operands[0])
            self.add_line(f"{array}[{operands[1]} + {node.attribute}] = {operands[2]};")
            return array
        if node.operation == "bitcast":
            source = self._declare_value(node.attribute, operands[0])
            result = self._declare_value(node.dtype, "0")
            self.add_line(f"memcpy(&{result}, &{source}, sizeof {result});")
            return result
        return self._declare_value(node.dtype, self._format_operation(node, operands))

    def evaluate_loop(self, condition: int, blocks: Sequence[Block], variables: list[int]) -> None:
        for variable, initial in zip(variables, self.read_sources(variables, 0), strict=True):
            if variable in self.graph.array_sizes:
                self.scope[variable] = self._acquire_array(variable, initial)
            else:
                self.scope[variable] = self._declare_value(
                    self.graph.nodes[variable].dtype, initial
                )
        self.add_line("#pragma unroll 1")
        with self._open_scope("for (int iteration = 0; iteration < iteration_limit; ++iteration)"):
            self.evaluate_block(blocks[0])
            self.add_line(f"if (!{self.read_value(condition)}) break;")
            self.evaluate_block(blocks[1])
            self._assign_variables(variables, 1)

    def evaluate_branch(
        self, condition: int, blocks: Sequence[Block], variables: list[int]
    ) -> None:
        arrays = [x for x in variables if x in self.graph.array_sizes]
        scalars = [x for x in variables if x not in self.graph.array_sizes]
        self.scope.update({x: self._declare_value(self.graph.nodes[x].dtype, "0") for x in scalars})
        with self._open_scope(f"if ({self.read_value(condition)})"):
            self.evaluate_block(blocks[0])
            self._assign_variables(scalars, 0)
            for variable, source in zip(arrays, self.read_sources(arrays, 0), strict=True):
                self.scope[variable] = self._acquire_array(variable, source)
        with self._open_scope("else"):
            self.evaluate_block(blocks[1])
            self._assign_variables(variables, 1)

    def _format_operation(self, node: Node, operands: list[str]) -> str:
        name, dtype = node.operation, node.dtype
        fields = {"type": _C_TYPES[dtype], "attribute": node.attribute}
        if name in _TEMPLATES:
            return _TEMPLATES[name].format(*operands, **fields)
        if dtype[0] == "f":
            if name in _FLOAT_TEMPLATES:
                return _FLOAT_TEMPLATES[name].format(*operands)
            assert name in MATH_FUNCTIONS, name
            function = _C_FUNCTION_NAMES.get(name, name) + ("f" if dtype == "float32" else "")
            return f"{function}({', '.join(f'({_C_TYPES[dtype]}){x}' for x in operands)})"
        info = np.iinfo(dtype)
        return _INTEGER_TEMPLATES[name].format(
            *operands,
            **fields,
            bits=info.bits,
            low=self.make_constant(dtype, info.min),
            high=self.make_constant(dtype, info.max),
            signed=_C_TYPES[f"int{info.bits}"],
            unsigned=_C_TYPES[f"uint{info.bits}"],
            wide=_C_TYPES[f"uint{max(info.bits, 32)}"],
            suffix="ll" if info.bits == 64 else "",
        )

    @contextlib.contextmanager
    def _open_scope(self, header: str) -> Iterator[None]:
        self.add_line(header + " {")
        self._indent += "  "
        yield
        self._indent = self._indent[:-2]
        self.add_line("}")

    def _declare_value(self, dtype: DType, expression: str) -> str:
        name = f"v{next(self._name_indices)}"
        self.add_line(f"{_C_TYPES[dtype]} {name} = {expression};")
        return name

    def _declare_array(self, index: int) -> str:
        name, c_type = f"a{next(self._name_indices)}", _C_TYPES[self.graph.nodes[index].dtype]
        self.declarations.append(f"  {c_type} {name}[{self.graph.array_sizes[index]}];")
        return name

    def _emit_array(self, index: int, elements: list[str]) -> str:
        array, nodes = self._declare_array(index), self.graph.nodes
        for i, (value, element) in enumerate(zip(nodes[index].operands, elements, strict=True)):
            if nodes[abs(value)].operation != "undefined":
                self.add_line(f"{array}[{i}] = {element};")
        return array

    def _copy_array(self, index: int, source: str, target: str | None = None) -> str:
        """Copies an array of the size of the node `index` to `target`, by default a new array."""
        target, size = target or self._declare_array(index), self.graph.array_sizes[index]
        self.add_line(f"for (int i = 0; i < {size}; ++i) {target}[i] = {source}[i];")
        return target

    def _acquire_array(self, index: int, source: str) -> str:
        """Returns an array with the contents of `source` that the node `index` may modify."""
        return source if index in self._in_place_updates else self._copy_array(index, source)

    def _assign_variables(self, variables: list[int], position: int) -> None:
        """Assigns each variable its operand at `position`, which may be another variable."""
        copies = {}
        for variable, source in zip(variables, self.read_sources(variables, position), strict=True):
            if variable not in self.graph.array_sizes:
                copies[variable] = self._declare_value(self.graph.nodes[variable].dtype, source)
            elif source != self.scope[variable]:
                copies[variable] = self._copy_array(variable, source)
        for variable, copy in copies.items():
            if variable in self.graph.array_sizes:
                self._copy_array(variable, copy, target=self.scope[variable])
            else:
                self.add_line(f"{self.scope[variable]} = {copy};")
