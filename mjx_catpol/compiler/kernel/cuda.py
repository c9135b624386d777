"""The CUDA target. NVRTC, which needs no GPU, compiles a kernel to PTX, and XLA launches that."""

import functools
import math
import re
from typing import Any

import jax
import numpy as np

from mjx_catpol.backend import cache
from mjx_catpol.compiler.kernel import codegen
from mjx_catpol.compiler.kernel.executable import Executable, KernelError
from mjx_catpol.compiler.kernel.program import KernelProgram

CUSTOM_CALL_TARGET = "__gpu$xla.gpu.ptx"  # XLA's own launcher, so no compiled extension is needed.
# The block size, and the blocks that must fit on a multiprocessor. With a thread for each example,
# blocks of one warp spread a batch over many multiprocessors, and registers are plentiful.
_EXAMPLE_LAUNCH_BOUNDS = (32, 1)
_GRID_LAUNCH_BOUNDS = (64, 10)  # One tile, and 96 registers.
_OPTIONS = (
    # The driver compiles Turing's PTX for any later GPU, including those newer than NVRTC.
    "--gpu-architecture=compute_75",
    # As in XLA's own kernels, these are within 2 ulps.
    "--prec-div=false",
    "--prec-sqrt=false",
    "--disable-warnings",
)
_TEMPLATE = """\
#define DEVICE static __device__ __forceinline__
#define TRUNCATE(type, x, low, high) (type)(x)  // The instruction saturates.

{thread_function}
extern "C" __global__ void __launch_bounds__{launch_bounds} {name}({parameters}) {{
  run_thread(blockIdx.x * {block_size}ull + threadIdx.x, {arguments});
}}
"""


def build_executable(name: str, program: KernelProgram, fast_math: bool) -> Executable:
    """Returns `program` compiled for any NVIDIA GPU from Turing on.

    Raises:
      KernelError: NVRTC is not installed, or rejects the source.
    """
    launch_bounds = _GRID_LAUNCH_BOUNDS if program.grid_shape else _EXAMPLE_LAUNCH_BOUNDS
    block_size, _ = launch_bounds
    source = _TEMPLATE.format(
        thread_function=codegen.generate_thread_function(program),
        launch_bounds=launch_bounds,
        block_size=block_size,
        name=name,
        parameters=codegen.format_parameters(program),
        arguments=", ".join(codegen.get_parameters(program)),
    )
    ptx = compile_to_ptx(source, (*_OPTIONS, "--use_fast_math") if fast_math else _OPTIONS)

    def launch_kernel(thread_count: int, output_types: Any, *operands: Any) -> list[jax.Array]:
        dimensions = {"grid_x": math.ceil(thread_count / block_size), "grid_y": 1, "grid_z": 1}
        dimensions |= {"block_x": block_size, "block_y": 1, "block_z": 1, "shared_mem_bytes": 0}
        outputs = jax.ffi.ffi_call(CUSTOM_CALL_TARGET, output_types)(
            *operands,
            name=name,
            kernel_type="ptx",
            kernel_data=ptx,
            **{key: np.int32(size) for key, size in dimensions.items()},
        )
        return list(outputs)

    return Executable(name, program, source, launch_kernel, ptx)


@functools.cache
def compile_to_ptx(source: str, options: tuple[str, ...]) -> str:
    """Returns the PTX of `source`.

    Raises:
      KernelError: NVRTC is not installed, or rejects `source`.
    """
    try:
        from cuda.bindings import nvrtc  # Only the CUDA extras install it.

        version = nvrtc.nvrtcVersion()  # Loads the shared library.
    except (ImportError, RuntimeError) as error:
        raise KernelError(
            f"NVRTC cannot be loaded ({error}); install mjx-catpol[cuda] or mjx-catpol[cuda12]"
        ) from error
    key = (version, options, source)
    if (contents := cache.read_entry(key)) is not None:
        return make_ptx_portable(contents.decode())

    def call_nvrtc(function: Any, *args: Any) -> Any:
        status, *results = function(*args)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise KernelError(f"{function.__name__} returned {status.name}")
        return results[0] if results else None

    def read_string(get_size: Any, get_bytes: Any) -> str:
        buffer = bytearray(call_nvrtc(get_size, program))
        call_nvrtc(get_bytes, program, buffer)
        return buffer.decode().rstrip("\0")

    program = call_nvrtc(nvrtc.nvrtcCreateProgram, source.encode(), b"kernel.cu", 0, [], [])
    try:
        call_nvrtc(nvrtc.nvrtcCompileProgram, program, len(options), [x.encode() for x in options])
        ptx = read_string(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    except KernelError as error:
        log = read_string(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        raise KernelError(f"{error}: {log}") from None
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    cache.write_entry(key, ptx.encode())
    return make_ptx_portable(ptx)


def make_ptx_portable(ptx: str) -> str:
    """Returns `ptx` in a form that every driver of the same major CUDA release accepts.

    NVRTC declares the PTX version of its own minor release, which an older driver rejects. For
    Turing it uses nothing newer than the major version, except for an optional hint of PTX 8.3.
    """
    ptx = re.sub(r"(?m)^(\.version \d+)\.\d+", r"\1.0", ptx, count=1)
    return re.sub(r'(?m)^\s*\.pragma "used_bytes_mask [^"]*";\n', "", ptx)
