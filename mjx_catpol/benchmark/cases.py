"""Declares the benchmark's workloads and implementations.

This module imports no JAX, so that the parent process allocates no GPU memory.
"""

import dataclasses
import importlib.util
from collections.abc import Callable, Collection, Iterator, Sequence

# Does one unit of work synchronously, and returns the number of items that it processed.
type TimedFn = Callable[[], int]

OWN_LIBRARY = "mjx-catpol"
ACTION_REPEAT = 2  # Of the `step` workload.

# The item that each workload's rate counts. The keys are the choices of `--work`.
WORKLOAD_UNITS = {
    "physics": "control steps",
    "draw": "frames",
    "step": "steps with pixels",
    "update": "updates",
    "loop": "control steps",
}
# These start from states that dm_control simulates.
DM_CONTROL_WORKLOADS = frozenset({"physics", "draw", "step"})


@dataclasses.dataclass(frozen=True)
class Implementation:
    """One library's implementation of one workload.

    Attributes:
      library: `OWN_LIBRARY`, or a choice of `--peers`.
      workload: A key of `WORKLOAD_UNITS`.
      factory: The `module:function` in this package that builds a `TimedFn` from a `Case`.
      required_module: The module that must be installed.
      max_batch_size: The size beyond which a batch gains no throughput or takes too long.
      caveat: How its work differs from that of `OWN_LIBRARY`.
    """

    library: str
    workload: str
    factory: str
    required_module: str = "jax"
    max_batch_size: int | None = None
    caveat: str = ""

    @property
    def is_installed(self) -> bool:
        """Whether `required_module` is importable."""
        return importlib.util.find_spec(self.required_module) is not None


IMPLEMENTATIONS = (
    Implementation(OWN_LIBRARY, "physics", "workloads:prepare_physics"),
    Implementation(OWN_LIBRARY, "draw", "workloads:prepare_render"),
    Implementation(OWN_LIBRARY, "step", "workloads:prepare_step"),
    Implementation(OWN_LIBRARY, "update", "workloads:prepare_update"),
    Implementation(OWN_LIBRARY, "loop", "workloads:prepare_loop"),
    Implementation(
        "gymnasium",
        "step",
        "workloads:prepare_gymnasium_step",
        required_module="gymnasium",
        caveat="mjx-catpol with NumPy inputs and outputs",
    ),
    *(
        Implementation(
            "dm_control",
            workload,
            f"baselines:prepare_dm_control_{workload}",
            required_module="dm_control",
            max_batch_size=1,
            caveat="one process",
        )
        for workload in ("physics", "step")
    ),
    Implementation(
        "envpool",
        "physics",
        "baselines:prepare_envpool_physics",
        required_module="envpool",
        max_batch_size=256,
    ),
    Implementation(
        "envpool",
        "step",
        "baselines:prepare_envpool_step",
        required_module="envpool",
        max_batch_size=8,
        caveat="one reward per action repeat",
    ),
    Implementation(
        "mjx", "physics", "baselines:prepare_mjx_physics", caveat="no reward, observation or reset"
    ),
    Implementation(
        "playground",
        "physics",
        "baselines:prepare_playground_physics",
        required_module="mujoco_playground",
        caveat="modified tasks, with fewer solver iterations",
    ),
    Implementation(
        "warp",
        "draw",
        "baselines:prepare_warp_render",
        required_module="mujoco_warp",
        caveat="one sample per pixel; no reflections, sites or tendons",
    ),
    Implementation(
        "flax",
        "update",
        "baselines:prepare_flax_update",
        caveat="mjx-catpol's networks with XLA's convolutions",
    ),
)
LIBRARIES = tuple(dict.fromkeys(implementation.library for implementation in IMPLEMENTATIONS))


@dataclasses.dataclass(frozen=True)
class CaseOptions:
    """The settings that all cases of one benchmark share.

    Attributes:
      image_size: The height and width of a frame, in pixels.
      preset: The training preset of the `update` and `loop` workloads.
      duration_seconds: The target duration of a case's timing.
      device_count: The number of devices to shard a batch over, or None for the default.
    """

    image_size: int
    preset: str
    duration_seconds: float
    device_count: int | None


@dataclasses.dataclass(frozen=True)
class Case(CaseOptions):
    """One measurement to make: a row of the benchmark's table.

    Attributes:
      library: As in `Implementation`.
      workload: As in `Implementation`.
      task: A name in `TASKS`.
      batch_size: Environments or frames. `update` ignores it and uses the preset's batch size.
    """

    library: str
    workload: str
    task: str
    batch_size: int

    @property
    def implementation(self) -> Implementation:
        """The entry of `IMPLEMENTATIONS` that this case measures."""
        return next(
            candidate
            for candidate in IMPLEMENTATIONS
            if (candidate.library, candidate.workload) == (self.library, self.workload)
        )


def generate_cases(
    *,
    libraries: Collection[str],
    workloads: Sequence[str],
    tasks: Sequence[str],
    batch_sizes: Sequence[int],
    options: CaseOptions,
) -> Iterator[Case]:
    """Yields the cases of the installed `libraries`, grouped by workload and task.

    `OWN_LIBRARY` is first in each group. Batch sizes are clamped to each implementation's maximum.
    """
    for workload in workloads:
        implementations = [
            candidate
            for candidate in IMPLEMENTATIONS
            if candidate.workload == workload
            and candidate.library in libraries
            and candidate.is_installed
        ]
        for task in tasks:
            for implementation in implementations:
                limit = 1 if workload == "update" else implementation.max_batch_size
                for batch_size in dict.fromkeys(min(size, limit or size) for size in batch_sizes):
                    yield Case(
                        library=implementation.library,
                        workload=workload,
                        task=task,
                        batch_size=batch_size,
                        **dataclasses.asdict(options),
                    )
