"""The CPU cores and memory that this process may use."""

import contextlib
import os
from pathlib import Path

import psutil

_CGROUP_MEMORY_LIMIT_PATHS = (
    "/sys/fs/cgroup/memory.max",  # cgroup v2
    "/sys/fs/cgroup/memory/memory.limit_in_bytes",  # cgroup v1
)


def count_usable_cores() -> int:
    """Returns the number of cores in the affinity mask, or of all cores where there is no mask."""
    if hasattr(os, "sched_getaffinity"):  # `os.process_cpu_count` is missing on Python 3.12.
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def get_usable_memory_bytes() -> int:
    """Returns the host's available memory, capped by the container's cgroup limit."""
    limits = [psutil.virtual_memory().available]
    for path in _CGROUP_MEMORY_LIMIT_PATHS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)
