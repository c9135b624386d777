"""The GPUs that programs can be compiled for without one, from NVIDIA's data sheets."""

from typing import NamedTuple

_KIB, _MIB, _GIB = 2**10, 2**20, 2**30


class Gpu(NamedTuple):
    """The properties that XLA's compiler reads."""

    name: str
    compute_capability: tuple[int, int]
    multiprocessor_count: int
    float_units: int  # of a multiprocessor, as are the next two
    max_resident_threads: int
    shared_memory_bytes: int
    l2_cache_bytes: int
    memory_bytes: int
    bytes_per_second: int
    clock_ghz: float


GPUS = {
    "h100": Gpu(
        name="NVIDIA H100 80GB HBM3",
        compute_capability=(9, 0),
        multiprocessor_count=132,
        float_units=128,
        max_resident_threads=2048,
        shared_memory_bytes=228 * _KIB,
        l2_cache_bytes=50 * _MIB,
        memory_bytes=80 * _GIB,
        bytes_per_second=3352 * 10**9,
        clock_ghz=1.98,
    ),
    "a100": Gpu(
        name="NVIDIA A100-SXM4-80GB",
        compute_capability=(8, 0),
        multiprocessor_count=108,
        float_units=64,
        max_resident_threads=2048,
        shared_memory_bytes=164 * _KIB,
        l2_cache_bytes=40 * _MIB,
        memory_bytes=80 * _GIB,
        bytes_per_second=2039 * 10**9,
        clock_ghz=1.41,
    ),
    "rtx4090": Gpu(
        name="NVIDIA GeForce RTX 4090",
        compute_capability=(8, 9),
        multiprocessor_count=128,
        float_units=128,
        max_resident_threads=1536,
        shared_memory_bytes=100 * _KIB,
        l2_cache_bytes=72 * _MIB,
        memory_bytes=24 * _GIB,
        bytes_per_second=1008 * 10**9,
        clock_ghz=2.52,
    ),
}
