"""Describes the benchmark's machine, and plots its results."""

import contextlib
import dataclasses
import importlib.metadata
import platform
import re
from collections.abc import Mapping
from pathlib import Path

from mjx_catpol.benchmark.cases import LIBRARIES, WORKLOAD_UNITS, Case
from mjx_catpol.benchmark.timing import Measurement
from mjx_catpol.system.host import count_usable_cores

_DISTRIBUTIONS = ("jax", "flax", "mujoco", "dm_control", "envpool", "playground", "mujoco-warp")


@dataclasses.dataclass(frozen=True)
class MachineInfo:
    """The host of a benchmark.

    Attributes:
      cpu_model: The processor's model name.
      core_count: The cores that this process may use.
      versions: Of Python and of each relevant distribution that is installed.
    """

    cpu_model: str
    core_count: int
    versions: dict[str, str]


def get_machine_info() -> MachineInfo:
    """Returns a description of this host."""
    versions = {"python": platform.python_version()}
    for distribution in _DISTRIBUTIONS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[distribution] = importlib.metadata.version(distribution)
    return MachineInfo(_get_cpu_model(), count_usable_cores(), versions)


def plot_rates(measurements: Mapping[Case, Measurement], path: Path) -> None:
    """Plots rate against batch size, with a row for each workload and a column for each task."""
    from matplotlib.figure import Figure  # Deferred, because it is slow to import.

    workloads = list(dict.fromkeys(case.workload for case in measurements))
    tasks = list(dict.fromkeys(case.task for case in measurements))
    figure = Figure(figsize=(3.6 * len(tasks), 2.8 * len(workloads)), layout="constrained")
    subplots = figure.subplots(len(workloads), len(tasks), squeeze=False, sharey="row")
    for workload, row in zip(workloads, subplots, strict=True):
        row[0].set_ylabel(f"{workload}: {WORKLOAD_UNITS[workload]}/s")
        for task, axes in zip(tasks, row, strict=True):
            for color_index, library in enumerate(LIBRARIES):
                points = sorted(
                    (case.batch_size, measurement.timing.median_rate)
                    for case, measurement in measurements.items()
                    if (case.workload, case.task, case.library) == (workload, task, library)
                )
                if points:
                    batch_sizes, rates = zip(*points, strict=True)
                    axes.loglog(batch_sizes, rates, "o-", color=f"C{color_index}", label=library)
            axes.set(title=task, xlabel="batch size")
            if axes.lines:
                axes.legend(fontsize="small")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def _get_cpu_model() -> str:
    if platform.system() != "Linux":
        return platform.processor()
    match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return match[1] if match else platform.machine()
