"""Runs XLA's compiler for an NVIDIA GPU on any machine. Nothing is executed or autotuned."""

import dataclasses
import importlib.util
import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from mjx_catpol.benchmark.gpus import Gpu
from mjx_catpol.benchmark.hlo import count_launches
from mjx_catpol.compiler import record_kernels
from mjx_catpol.errors import UserError

# A `GpuTargetConfigProto`. The limits that it spells out are those of every GPU since Turing.
_TARGET_CONFIG = """
platform_name: "CUDA"
device_description_str: "{gpu.name}"
dnn_version_info {{ major: 9 minor: 4 }}
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} }}
  core_count: {gpu.multiprocessor_count}
  fpus_per_core: {gpu.float_units}
  threads_per_core_limit: {gpu.max_resident_threads}
  shared_memory_per_core: {gpu.shared_memory_bytes}
  shared_memory_per_block_optin: {block_shared_memory_bytes}
  l2_cache_size: {gpu.l2_cache_bytes}
  device_memory_size: {gpu.memory_bytes}
  memory_bandwidth: {gpu.bytes_per_second}
  clock_rate_ghz: {gpu.clock_ghz}
  shared_memory_per_block: 49152
  threads_per_block_limit: 1024
  threads_per_warp: 32
  registers_per_core_limit: 65536
  registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
}}
"""
_RESERVED_SHARED_MEMORY_BYTES = 1024  # The driver's, in each block.


class KernelResources(NamedTuple):
    """What one thread of a generated kernel needs, according to `ptxas`."""

    name: str
    registers: int
    spill_bytes: int  # of the instructions that store spilled registers
    local_memory_bytes: int  # arrays and spill slots
    assembly_seconds: float  # The driver spends about as long when it first loads the kernel.


@dataclasses.dataclass(frozen=True)
class CompilationReport:
    """The cost of one call of a function on a GPU.

    Attributes:
      kernels: Launches, with the body of a data-dependent loop and every branch counted once.
      dynamic_loops: Data-dependent loops, each of whose tests is a copy to the host.
      memory_bytes: Arguments, results and temporary buffers.
      compile_seconds: Tracing, generating kernels and XLA's compilation, without a cache.
      generated_kernels: The kernels that NVRTC compiled.
    """

    kernels: int
    dynamic_loops: int
    memory_bytes: int
    compile_seconds: float
    generated_kernels: list[KernelResources]


def require_cuda_packages() -> None:
    """Raises `UserError` unless XLA's CUDA plugin and NVRTC's bindings are installed."""
    has_plugin = any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13))
    if not (has_plugin and importlib.util.find_spec("cuda")):
        raise UserError(
            "compiling for a GPU needs the CUDA packages, though no GPU; install mjx-catpol[cuda]"
        )


def compile_for_gpu(gpu: Gpu, function: Callable[..., Any], *args: Any) -> CompilationReport:
    """Returns the report of `function` for `args`, pytrees of anything with a shape and a dtype."""
    major, minor = gpu.compute_capability
    target_config = _TARGET_CONFIG.format(
        gpu=gpu,
        major=major,
        minor=minor,
        block_shared_memory_bytes=gpu.shared_memory_bytes - _RESERVED_SHARED_MEMORY_BYTES,
    )
    jax.devices()  # Registers the CUDA plugin.
    topology = topologies.get_topology_desc(
        gpu.name, "cuda", target_config=target_config, topology="1x1x1"
    )
    sharding = jax.NamedSharding(jax.sharding.Mesh(topology.devices, "device"), jax.P())
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    start_time = time.perf_counter()
    with record_kernels() as executables:
        compiled = jax.jit(function).lower(*args).compile()
    compile_seconds = time.perf_counter() - start_time
    launches, memory = count_launches(compiled.as_text() or ""), compiled.memory_analysis()
    assert memory
    names_by_ptx = {executable.ptx: executable.name for executable in executables if executable.ptx}
    return CompilationReport(
        kernels=launches.kernels,
        dynamic_loops=launches.dynamic_loops,
        memory_bytes=memory.argument_size_in_bytes
        + memory.output_size_in_bytes
        + memory.temp_size_in_bytes,
        compile_seconds=compile_seconds,
        generated_kernels=[_assemble_ptx(gpu, name, ptx) for ptx, name in names_by_ptx.items()],
    )


def _assemble_ptx(gpu: Gpu, name: str, ptx: str) -> KernelResources:
    from cuda.pathfinder import find_nvidia_binary_utility  # Only the CUDA extras install it.

    architecture = "sm_{}{}".format(*gpu.compute_capability)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "kernel.ptx")
        path.write_text(ptx)
        command = [find_nvidia_binary_utility("ptxas"), "-v", f"-arch={architecture}", path]
        start_time = time.perf_counter()
        log = subprocess.run(
            command, cwd=directory, capture_output=True, text=True, check=True
        ).stderr

    def read_number(suffix: str) -> int:
        return max(map(int, re.findall(rf"(\d+) {suffix}", log)))

    return KernelResources(
        name=name,
        registers=read_number("registers"),
        spill_bytes=read_number("bytes spill stores"),
        local_memory_bytes=read_number("bytes stack frame"),
        assembly_seconds=time.perf_counter() - start_time,
    )
