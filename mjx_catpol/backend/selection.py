"""The `Backend`: every choice that depends on the kind of device, made in one place."""

import dataclasses
import sys
from typing import Literal

_MIN_KERNEL_COMPUTE_CAPABILITY = (7, 5)  # Turing, the oldest that CUDA 13 supports.
_HOPPER_MAJOR_VERSION = 9
# By default, XLA leaves loops, branches, convolutions and short sequences out of CUDA graphs.
_CUDA_GRAPH_OPTIONS = (
    (
        "xla_gpu_enable_command_buffer",
        "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE,DYNAMIC_SLICE_FUSION",
    ),
    ("xla_gpu_graph_min_graph_size", 1),
)


@dataclasses.dataclass(frozen=True)
class Backend:
    """Implementation choices for one kind of device. They change results by rounding only.

    Attributes:
      is_cpu: Whether programs run on the host's cores and memory.
      compute_dtype: The dtype of the networks' matrix products under `--precision auto`.
      native_convolutions: Whether to use XLA's convolutions instead of matrix products.
      unrolls_time: Whether the learner unrolls its recurrences, which takes fewer kernels.
      compiler_options: XLA's options for the training loop, as (name, value) pairs.
      kernel_target: What generated kernels are compiled for, or None if there are none.
      physics_implementation: Scalar tapes, one generated kernel per action, or plain XLA.
      physics_tile_size: Environments that are stepped together.
      contact_block_size: Contact slots that are processed together.
      render_block_size: Screen tiles that are culled together.
      render_chunk_size: Screen tiles that are shaded together.
      uses_mosaic: Whether Mosaic GPU compiles the physics kernel instead of NVRTC.
    """

    is_cpu: bool
    compute_dtype: Literal["float32", "bfloat16"]
    native_convolutions: bool
    unrolls_time: bool
    compiler_options: tuple[tuple[str, str | int | bool], ...]
    kernel_target: Literal["cuda", "host"] | None
    physics_implementation: Literal["tape", "kernel", "xla"]
    physics_tile_size: int
    contact_block_size: int
    render_block_size: int
    render_chunk_size: int
    uses_mosaic: bool = False


# Tiles fit the cache, and loops over small blocks exit early.
CPU_BACKEND = Backend(
    is_cpu=True,
    compute_dtype="float32",
    native_convolutions=False,  # XLA's convolution gradients are ten times slower on a CPU.
    unrolls_time=False,
    compiler_options=(),
    kernel_target=None,
    physics_implementation="tape",
    physics_tile_size=128,
    contact_block_size=2,
    render_block_size=1 << 16,
    render_chunk_size=176,  # Not a power of two, which would alias cache sets.
)


def make_accelerator_backend(compute_capability: tuple[int, int] | None = None) -> Backend:
    """Returns the backend of a GPU or TPU, which favors few, large kernels.

    Args:
      compute_capability: (major, minor) of an NVIDIA GPU, or None for any other accelerator.
    """
    has_kernel = (compute_capability or (0, 0)) >= _MIN_KERNEL_COMPUTE_CAPABILITY
    return Backend(
        is_cpu=False,
        compute_dtype="bfloat16",
        native_convolutions=True,
        unrolls_time=True,
        compiler_options=_CUDA_GRAPH_OPTIONS if compute_capability else (),
        kernel_target="cuda" if has_kernel else None,
        physics_implementation="kernel" if has_kernel else "xla",
        physics_tile_size=sys.maxsize,
        contact_block_size=64,
        render_block_size=1 << 20,
        render_chunk_size=1 << 15,
        uses_mosaic=(compute_capability or (0, 0))[0] == _HOPPER_MAJOR_VERSION,
    )


def detect_backend() -> Backend:
    """Returns the backend of JAX's default device. This initializes JAX."""
    import jax  # Deferred, so that invalid flags are rejected before JAX loads.

    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return CPU_BACKEND
    if "cuda" not in device.client.platform_version.lower():
        return make_accelerator_backend()
    major, minor = map(int, device.compute_capability.split("."))
    return make_accelerator_backend((major, minor))
