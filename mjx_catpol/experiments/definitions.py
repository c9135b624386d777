"""Defines the training runs behind Figures 3 and 4 of the paper."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from mjx_catpol.envs import names
from mjx_catpol.experiments.pool import Job

# The paper does not name its tasks. These are inferred from its text and action sizes.
TASKS_BY_FIGURE = {
    3: "cartpole_swingup,reacher_easy,ball_in_cup_catch,cheetah_run,walker_walk,walker_run",
    4: "cheetah_run,walker_walk",
}
# The `train` flags of each method. Both figures name the default 8x8 mode `ste`, and so share it.
METHODS_BY_FIGURE = {
    3: {policy: f"--policy {policy}" for policy in ("ste", "gumbel", "gaussian")},
    4: {
        "ste_4x4": "--policy ste --mode_variables 4 --mode_classes 4",
        "ste": "--policy ste --mode_variables 8 --mode_classes 8",
        "ste_16x16": "--policy ste --mode_variables 16 --mode_classes 16",
        "ste_1x64": "--policy ste --mode_variables 1 --mode_classes 64",
    },
}


def make_jobs(
    figure: int,
    *,
    tasks: str | None,
    seeds: range,
    root_directory: Path,
    common_flags: Sequence[str],
) -> list[Job]:
    """Returns a figure's jobs in order of seed, so that partial results cover every method.

    Args:
      figure: 3 or 4.
      tasks: Comma-separated task names, or None for those of the figure.
      seeds: The seeds of each task and method.
      root_directory: The parent of the run directories, which are `<task>/<method>/<seed>`.
      common_flags: `train` flags for every job.
    """
    task_names = names.resolve_suite_tasks(tasks or TASKS_BY_FIGURE[figure])
    jobs = []
    for seed, task in itertools.product(seeds, task_names):
        for method, method_flags in METHODS_BY_FIGURE[figure].items():
            run_directory = root_directory / task / method / str(seed)
            run_flags = ("--env", task, "--seed", str(seed), "--logdir", str(run_directory))
            jobs.append(Job(run_directory, (*common_flags, *method_flags.split(), *run_flags)))
    return jobs
