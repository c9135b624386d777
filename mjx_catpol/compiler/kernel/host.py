"""The host target. The system's C compiler builds a kernel, and XLA's FFI calls it."""

import ctypes
import functools
import hashlib
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import jax

from mjx_catpol.compiler.kernel import codegen
from mjx_catpol.compiler.kernel.executable import Executable, KernelError
from mjx_catpol.compiler.kernel.program import KernelProgram

_OPTIONS = ("-shared", "-fPIC", "-w", "-fno-math-errno")
_TEMPLATE = """\
#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "xla/ffi/api/c_api.h"

#define DEVICE static
#define TRUNCATE(type, x, low, high) (x != x ? 0 : x <= low ? low : x >= high ? high : (type)x)
#define __popc __builtin_popcount
#define __popcll __builtin_popcountll
#define __clz(x) (x ? __builtin_clz(x) : 32)
#define __clzll(x) (x ? __builtin_clzll(x) : 64)
#define rsqrt(x) (1 / sqrt(x))
#define rsqrtf(x) (1 / sqrtf(x))
#define erfinvf erfinv

// Newton's method on log(erfc(y)), which is concave, from above.
static inline double erfinv(double x) {{
  double tail = 1 - fabs(x), y = sqrt(-log1p(-fabs(x)));
  if (fabs(x) < 1e-5) return x * (1 + M_PI / 12 * x * x) / M_2_SQRTPI;
  for (int i = 0; i < 8 && tail > 0; ++i)
    y += log(erfc(y) / tail) * erfc(y) * exp(y * y) / M_2_SQRTPI;
  return copysign(y, x);
}}

{thread_function}
XLA_FFI_Error* handle_call(XLA_FFI_CallFrame* frame) {{
  // XLA first queries the version of the interface.
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {{
    XLA_FFI_Metadata* metadata = ((XLA_FFI_Metadata_Extension*)frame->extension_start)->metadata;
    metadata->api_version.major_version = XLA_FFI_API_MAJOR;
    metadata->api_version.minor_version = XLA_FFI_API_MINOR;
    metadata->traits = 0;
    return NULL;
  }}
  void* buffers[{buffer_count}];
  for (int i = 0; i < {buffer_count}; ++i) {{
    int j = i - frame->args.size;
    buffers[i] = ((XLA_FFI_Buffer*)(j < 0 ? frame->args.args[i] : frame->rets.rets[j]))->data;
  }}
  const unsigned long long thread_count = *(int*)buffers[0] * {threads_per_example}ull;
  for (unsigned long long thread = 0; thread < thread_count; ++thread)
    run_thread(thread, {arguments});
  return NULL;
}}
"""


def build_executable(name: str, program: KernelProgram, fast_math: bool) -> Executable:
    """Returns `program` compiled for this machine's CPU, which ignores `fast_math`.

    Raises:
      KernelError: There is no C compiler, or it rejects the source.
    """
    buffer_count = len(codegen.get_parameters(program))
    source = _TEMPLATE.format(
        thread_function=codegen.generate_thread_function(program),
        buffer_count=buffer_count,
        threads_per_example=program.threads_per_example,
        arguments=", ".join(f"buffers[{i}]" for i in range(buffer_count)),
    )
    is_optimized = not jax.config.values["jax_disable_most_optimizations"]
    target = register_handler(source, (*_OPTIONS, "-O2" if is_optimized else "-O0"))

    def launch_kernel(_: int, output_types: Any, *operands: Any) -> list[jax.Array]:
        return list(jax.ffi.ffi_call(target, output_types)(*operands))

    return Executable(name, program, source, launch_kernel)


@functools.cache
def register_handler(source: str, options: tuple[str, ...]) -> str:
    """Compiles and loads `source`, and returns the name of its custom call."""
    if (compiler := shutil.which("cc")) is None:
        raise KernelError("there is no C compiler named cc on the PATH")
    target = f"mjx_catpol_{hashlib.sha256(repr((source, options)).encode()).hexdigest()[:32]}"
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, f"{target}.so")
        command = [compiler, *options, f"-I{jax.ffi.include_dir()}", "-o", str(path)]
        result = subprocess.run(
            [*command, "-x", "c", "-", "-lm"], input=source, text=True, capture_output=True
        )
        if result.returncode:
            raise KernelError(f"cc exited with status {result.returncode}: {result.stderr}")
        library = ctypes.CDLL(str(path))
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(library.handle_call), platform="cpu")
    return target
