"""Checks a kernel on its device against NumPy, to detect a faulty compiler, driver or launch.

Both evaluate the scalar graph on random inputs, with every loop limited to a few iterations. That
executes the body of each loop, and bounds both the cost and the growth of rounding errors.
"""

import concurrent.futures
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from mjx_catpol.compiler.graph import Block, Node
from mjx_catpol.compiler.kernel.evaluation import Evaluator
from mjx_catpol.compiler.kernel.executable import Executable, KernelError
from mjx_catpol.compiler.kernel.program import KernelProgram
from mjx_catpol.compiler.operations import DType, apply_operation

_THREAD_COUNT = 64
_GRID_EXAMPLE_COUNT = 4  # A kernel with a grid has many threads for each example.
_INPUT_STD = 0.1
_MAX_INTEGER_INPUT = 16
_MAX_ITERATIONS = 2
# Rounding changes the branches that a few threads take, so the limit applies to a quantile.
_ERROR_QUANTILE = 0.9
_MIN_TOLERANCE = 1e-3
# An ill-conditioned model amplifies rounding errors, so each output's tolerance also includes a
# multiple of its change when every product and quotient is perturbed by a few machine epsilons.
_PERTURBED_OPERATIONS = ("mul", "div")
_PERTURBATION_EPSILONS = 4
_SENSITIVITY_FACTOR = 10

_verified: set[tuple[str, str]] = set()  # The source and the device kind.


def get_devices_to_verify(executable: Executable) -> list[jax.Device]:
    """Returns this process's GPUs for a CUDA kernel. There are none if it only lowers for CUDA."""
    return [device for device in jax.local_devices() if executable.ptx and device.platform == "gpu"]


def verify_executable(executable: Executable) -> None:
    """Checks `executable` once on each kind of local GPU. It may be called while tracing.

    Raises:
      KernelError: The kernel cannot be launched, or its outputs differ from those of its program.
    """
    for device in get_devices_to_verify(executable):
        if (executable.source, device.device_kind) in _verified:
            continue
        errors, tolerances = measure_errors(executable, device)
        if (errors > tolerances).any():
            index = np.argmax(errors > tolerances)
            raise KernelError(
                f"its error on {device.device_kind} is {errors[index]:.2g} in output {index},"
                f" above the limit of {tolerances[index]:.2g}"
            )
        _verified.add((executable.source, device.device_kind))


def measure_errors(executable: Executable, device: jax.Device) -> tuple[np.ndarray, np.ndarray]:
    """Returns the relative error and the tolerance of each output."""
    program, rng = executable.program, np.random.default_rng(0)
    batch_size = _GRID_EXAMPLE_COUNT if program.grid_shape else _THREAD_COUNT
    inputs = {
        dtype: _sample_inputs(rng, dtype, (batch_size, program.graph.array_sizes[buffer]))
        for dtype, buffer in program.inputs.items()
    }
    threads = (
        np.arange(_THREAD_COUNT) % batch_size,
        *(rng.integers(size, size=_THREAD_COUNT) for size in program.grid_shape),
    )
    is_x64 = jax.config.values["jax_enable_x64"]

    def run_kernel() -> np.ndarray:
        with jax.enable_x64(is_x64), jax.default_device(device):
            launch = jax.jit(lambda inputs: executable(inputs, batch_size, _MAX_ITERATIONS))
            outputs = jax.device_get(launch(inputs))
        return np.hstack([outputs[dtype][threads] for dtype in program.outputs], dtype=float).T

    # Another thread is outside the caller's traces and mesh.
    with concurrent.futures.ThreadPoolExecutor(1) as executor, np.errstate(all="ignore"):
        future = executor.submit(run_kernel)
        expected, perturbed = _NumpyEvaluator(program, inputs, threads).compute_outputs()
        try:
            actual = future.result()
        except jax.errors.JaxRuntimeError as error:
            raise KernelError(f"its launch on {device.device_kind} failed: {error}") from error
        tolerances = _MIN_TOLERANCE + _SENSITIVITY_FACTOR * _compute_errors(perturbed, expected)
        return _compute_errors(actual, expected), tolerances


def _sample_inputs(rng: np.random.Generator, dtype: DType, shape: tuple[int, int]) -> np.ndarray:
    if dtype[0] == "f":
        return rng.normal(0, _INPUT_STD, shape).astype(dtype)
    return rng.integers(2 if dtype == "bool" else _MAX_INTEGER_INPUT, size=shape).astype(dtype)


def _compute_errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Returns the relative error of each output, at `_ERROR_QUANTILE` over the threads."""
    errors = np.abs(actual - expected) / (1 + np.abs(expected))
    errors[np.isnan(errors)] = np.inf
    errors[~np.isfinite(actual) & ~np.isfinite(expected)] = 0
    return np.quantile(errors, _ERROR_QUANTILE, axis=1, method="higher")


class _NumpyEvaluator(Evaluator):
    """Evaluates each thread in two lanes, the second perturbed. Arrays are [size, lanes]."""

    def __init__(
        self, program: KernelProgram, inputs: dict[DType, np.ndarray], threads: Sequence[np.ndarray]
    ) -> None:
        super().__init__(program.graph, program.output_values)
        self._program, self._lanes = program, np.arange(2 * _THREAD_COUNT)
        examples, *indices = (np.tile(x, 2) for x in threads)
        self.scope.update(zip(program.indices, indices, strict=True))
        for dtype, buffer in program.inputs.items():
            self.scope[buffer] = inputs[dtype][examples].T
        for tables in program.tables.values():
            for buffer, table in tables.items():
                self.scope[buffer] = np.broadcast_to(table[:, None], (len(table), len(examples)))
        noise = np.random.default_rng(1).uniform(-1, 1, (31, len(examples)))
        noise *= _PERTURBATION_EPSILONS * (self._lanes >= _THREAD_COUNT)
        self._factors = {x: (1 + np.finfo(x).eps * noise).astype(x) for x in ("float32", "float64")}

    def compute_outputs(self) -> list[np.ndarray]:
        """Returns the outputs [outputs, threads] without and with the perturbations."""
        self.evaluate_block(self.graph.root_block)
        results = map(self.read_value, self._program.output_values)
        return np.hsplit(self._stack_lanes(list(results), "float64"), 2)

    def make_constant(self, dtype: DType, number: float) -> Any:
        return np.asarray(number, dtype)

    def negate_result(self, result: Any) -> Any:
        return -result

    def read_element(self, buffer: np.ndarray, position: int) -> np.ndarray:
        return buffer[position]

    def evaluate_node(self, index: int, node: Node, operands: list[Any]) -> np.ndarray:
        name, dtype, _, attribute = node
        if name == "array":
            return self._stack_lanes(operands, dtype)
        if name == "read":
            return operands[0][operands[1] + attribute, self._lanes]
        if name == "write":
            array = operands[0].copy()
            array[operands[1] + attribute, self._lanes] = operands[2]
            return array
        result = apply_operation(name, dtype, attribute, *operands)
        if name in _PERTURBED_OPERATIONS and dtype in self._factors:
            return result * self._factors[dtype][index % len(self._factors[dtype])]
        return result

    def evaluate_loop(self, condition: int, blocks: Sequence[Block], variables: list[int]) -> None:
        self._select_results(variables, True, *[self.read_sources(variables, 0)] * 2)
        for _ in range(_MAX_ITERATIONS):
            for block in blocks:
                self.evaluate_block(block)
            results = self.read_sources(variables, 1), [self.scope[x] for x in variables]
            self._select_results(variables, self.read_value(condition), *results)

    def evaluate_branch(
        self, condition: int, blocks: Sequence[Block], variables: list[int]
    ) -> None:
        for block in blocks:
            self.evaluate_block(block)
        results = self.read_sources(variables, 0), self.read_sources(variables, 1)
        self._select_results(variables, self.read_value(condition), *results)

    def _select_results(self, variables: list[int], mask: Any, *results: list[Any]) -> None:
        for variable, *pair in zip(variables, *results, strict=True):
            dtype = self.graph.nodes[variable].dtype
            self.scope[variable] = np.where(mask, *(np.asarray(x, dtype) for x in pair))

    def _stack_lanes(self, results: list[Any], dtype: DType) -> np.ndarray:
        rows = np.empty((len(results), len(self._lanes)), dtype)
        for row, result in zip(rows, results, strict=True):
            row[:] = result
        return rows
