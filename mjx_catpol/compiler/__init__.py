"""Compiles a JAX function of one environment to scalar instructions that run over a batch.

XLA turns MJX's small arrays into hundreds of kernels. They compile slowly; on a CPU they do not
vectorize over the batch, and on a GPU launching them takes longer than running them. This package
lowers the jaxpr to a graph of scalar operations and folds the model's constants into it. The graph
runs as one kernel of generated C, with a thread for each environment or pixel, or as a tape, with
the batch across a CPU's SIMD lanes.
"""

from mjx_catpol.compiler.cpu.program import compile_cpu_program, vmap_last
from mjx_catpol.compiler.kernel.executable import KernelError
from mjx_catpol.compiler.kernel.primitive import Target, compile_kernel, record_kernels
from mjx_catpol.compiler.scalarize import fold_zeros

__all__ = [
    "KernelError",
    "Target",
    "compile_cpu_program",
    "compile_kernel",
    "fold_zeros",
    "record_kernels",
    "vmap_last",
]
