"""A compiled kernel, and its launch from an XLA program."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from mjx_catpol.compiler.kernel.program import KernelProgram
from mjx_catpol.compiler.operations import DType

_NO_ITERATION_LIMIT = 2**31 - 1

# Takes the thread count, the types of the outputs, and the other buffers of `get_parameters`.
type Launcher = Callable[..., list[jax.Array]]


class KernelError(Exception):
    """The kernel cannot be compiled, or does not work on this device."""


@dataclasses.dataclass(frozen=True)
class Executable:
    """A kernel for any batch size.

    Attributes:
      name: The name of the kernel.
      program: What each thread computes.
      source: The C source.
      launch: Emits the custom call.
      ptx: The compiled code, if the target is CUDA.
    """

    name: str
    program: KernelProgram
    source: str
    launch: Launcher
    ptx: str | None = None

    def __call__(
        self,
        inputs: dict[DType, jax.Array],
        batch_size: int,
        max_iterations: int = _NO_ITERATION_LIMIT,
    ) -> dict[DType, jax.Array]:
        """Returns the outputs [B, *grid_shape, size] for `inputs` [B, size]."""
        program = self.program
        output_types = [
            jax.ShapeDtypeStruct((batch_size, *program.grid_shape, len(values)), dtype)
            for dtype, values in program.outputs.items()
        ]
        outputs = self.launch(
            batch_size * program.threads_per_example,
            output_types,
            np.array([batch_size, max_iterations], np.int32),
            *(inputs[dtype] for dtype in program.inputs),
            *(np.concatenate(list(tables.values())) for tables in program.tables.values()),
        )
        return dict(zip(program.outputs, outputs, strict=True))
