"""Times each case in a child process, which isolates its compilation time and peak memory."""

import dataclasses
import json
import os
import pkgutil
import resource
import statistics
import subprocess
import sys
import time
from typing import NamedTuple

from mjx_catpol.benchmark.cases import Case, TimedFn
from mjx_catpol.system.child_process import get_last_error_line, make_child_environment

_MAX_WINDOW_COUNT = 5
_SECOND_WINDOW_DEADLINE_SECONDS = 30


class Timing(NamedTuple):
    """The throughput of a `TimedFn`. Rates are in items per second, over the timing windows.

    Attributes:
      median_rate: The reported rate.
      min_rate: The rate of the slowest window.
      max_rate: The rate of the fastest window.
      items_per_cpu_second: Items per second of CPU time, summed over threads.
      first_call_seconds: The duration of the warm-up call, which includes compilation.
    """

    median_rate: float
    min_rate: float
    max_rate: float
    items_per_cpu_second: float
    first_call_seconds: float


@dataclasses.dataclass(frozen=True)
class Measurement:
    """The result of a case that completed.

    Attributes:
      timing: Its throughput.
      peak_host_bytes: The peak resident set size of its process.
      peak_device_bytes: The peak device memory, or None if the device does not report it.
      device_kind: JAX's name for the device.
    """

    timing: Timing
    peak_host_bytes: int
    peak_device_bytes: int | None
    device_kind: str


class MeasurementError(Exception):
    """A case failed or timed out. The message is one line."""


def measure_case(case: Case, timeout_seconds: float) -> Measurement:
    """Measures `case` in a child process, without the compilation cache.

    Raises:
      MeasurementError: The process failed, or ran for longer than `timeout_seconds`.
    """
    try:
        process = subprocess.run(
            [sys.executable, "-P", "-m", __name__, json.dumps(dataclasses.asdict(case))],
            env=make_child_environment(JAX_ENABLE_COMPILATION_CACHE="0"),
            capture_output=True,
            text=True,
            timeout=timeout_seconds,
        )
    except subprocess.TimeoutExpired:
        raise MeasurementError(f"timed out after {timeout_seconds:g} s") from None
    if process.returncode:
        raise MeasurementError(get_last_error_line(process.stderr, process.returncode))
    fields = json.loads(process.stdout.splitlines()[-1])
    return Measurement(timing=Timing(*fields.pop("timing")), **fields)


def time_calls(timed_fn: TimedFn, duration_seconds: float) -> Timing:
    """Calls `timed_fn` once to warm up, then repeatedly in five windows of equal duration.

    A window holds at least one call, so slow calls overrun `duration_seconds`. They get fewer
    windows: none starts after three times `duration_seconds`, except a second one within 30 s.
    """
    warmup_start = time.perf_counter()
    timed_fn()
    start, cpu_start = time.perf_counter(), time.process_time()

    rates: list[float] = []
    total_item_count = 0
    while len(rates) < _MAX_WINDOW_COUNT:
        deadline = 3 * duration_seconds
        if len(rates) < 2:
            deadline = max(deadline, _SECOND_WINDOW_DEADLINE_SECONDS)
        window_start = time.perf_counter()
        if window_start - start >= deadline:
            break
        item_count = timed_fn()
        while time.perf_counter() - window_start < duration_seconds / _MAX_WINDOW_COUNT:
            item_count += timed_fn()
        rates.append(item_count / (time.perf_counter() - window_start))
        total_item_count += item_count
    return Timing(
        median_rate=statistics.median(rates),
        min_rate=min(rates),
        max_rate=max(rates),
        items_per_cpu_second=total_item_count / (time.process_time() - cpu_start),
        first_call_seconds=start - warmup_start,
    )


def _measure_in_process(case: Case) -> Measurement:
    import jax  # Deferred, because only the child process may initialize devices.

    from mjx_catpol.backend import cluster

    if case.device_count or case.workload == "loop":
        cluster.initialize_devices(case.device_count)
    prepare_case = pkgutil.resolve_name(f"{__package__}.{case.implementation.factory}")
    timing = time_calls(prepare_case(case), case.duration_seconds)
    device = jax.devices()[0]
    max_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # Bytes on macOS, KiB on Linux.
    return Measurement(
        timing=timing,
        peak_host_bytes=max_rss * (1 if sys.platform == "darwin" else 1024),
        peak_device_bytes=(device.memory_stats() or {}).get("peak_bytes_in_use"),
        device_kind=device.device_kind,
    )


if __name__ == "__main__":
    measurement = _measure_in_process(Case(**json.loads(sys.argv[1])))
    print("\n" + json.dumps(dataclasses.asdict(measurement)), flush=True)
    os._exit(0)  # Some peers crash while they destroy their OpenGL contexts.
