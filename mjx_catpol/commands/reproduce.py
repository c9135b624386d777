"""`mjx-catpol reproduce`."""

import contextlib
import dataclasses
import math
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from mjx_catpol.commands import flags, plot, train
from mjx_catpol.config.settings import Config
from mjx_catpol.errors import UserError
from mjx_catpol.eval import curves
from mjx_catpol.experiments import definitions, pool
from mjx_catpol.storage import metrics_file, run_directory
from mjx_catpol.system import paths

_MAX_SEED_COUNT = 1000
# The experiments set these, so the flags after `--` may not.
_RESERVED_SETTINGS = {"env", "seed", "logdir", "policy", "mode_variables", "mode_classes", "preset"}


@dataclasses.dataclass(frozen=True)
class Flags:
    """Run the paper's experiments: Figure 3 (three actors) and Figure 4 (the shape of the mode).

    Repeating the command skips finished runs and resumes the rest.
    Flags after a bare -- are passed to every run: -- --steps 2e6 --obs state
    """

    figure: Literal["3", "4", "both"] = "both"
    """The experiment to run."""
    env: str | None = None
    """Comma-separated tasks that replace those of the figure."""
    seeds: int = 5
    """Number of runs of each method on each task."""
    first_seed: int = 0
    """The first of the consecutive seeds."""
    preset: Literal["auto", "paper", "gpu", "cpu", "debug"] = "auto"
    """The preset of every run."""
    logdir: Path = Path("logdir/reproduce")
    """The directory for the runs and the figures."""
    dry_run: bool = False
    """Print the number of remaining runs and steps, then exit."""


def main(argv: list[str]) -> int:
    """Runs the unfinished jobs and plots the figures. Returns 1 if a job failed."""
    args, train_flags = _parse_arguments(argv)
    root_directory = paths.check_output_path(args.logdir, "--logdir")
    gpu_workers = pool.find_gpu_workers()
    preset = args.preset
    if preset == "auto":
        preset = "gpu" if gpu_workers else "cpu"
    jobs_by_figure = {
        figure: definitions.make_jobs(
            figure,
            tasks=args.env,
            seeds=range(args.first_seed, args.first_seed + args.seeds),
            root_directory=root_directory,
            common_flags=[*train_flags, "--preset", preset],
        )
        for figure in definitions.METHODS_BY_FIGURE
        if args.figure in (str(figure), "both")
    }
    # Jobs of different figures are the same run if they have the same directory.
    unique_jobs = {job.run_directory: job for jobs in jobs_by_figure.values() for job in jobs}
    remaining_steps = {job: _count_remaining_steps(job) for job in unique_jobs.values()}
    pending_jobs = [job for job, step_count in remaining_steps.items() if step_count]
    workers = gpu_workers or pool.partition_cores(len(pending_jobs))
    hardware = f"{len(workers)} GPU" if gpu_workers else f"the CPU, {len(workers)} at a time"
    print(
        f"{len(unique_jobs)} runs at the {preset} preset:"
        f" {len(unique_jobs) - len(pending_jobs)} finished, {len(pending_jobs)} pending,"
        f" with {sum(remaining_steps.values()):,} steps remaining, on {hardware}",
        flush=True,
    )
    if args.dry_run:
        return 0

    failed_runs = _run_and_report_jobs(pending_jobs, workers)
    for figure, jobs in jobs_by_figure.items():
        if runs := [job.run_directory for job in jobs if job.run_directory not in failed_runs]:
            figure_path = root_directory / f"figure{figure}.png"
            print(f"\nFigure {figure}: {figure_path}")
            plot.report_curves(curves.read_curves(runs), "steps", figure_path)
    for run in failed_runs:
        print(f"error: {run} failed, and is omitted from the figures", file=sys.stderr)
    return int(bool(failed_runs))


def _parse_arguments(argv: list[str]) -> tuple[Flags, list[str]]:
    """Returns this command's flags and the `train` flags after `--`, both validated."""
    separator_index = argv.index("--") if "--" in argv else len(argv)
    args = flags.parse_flags(Flags, argv[:separator_index], "mjx-catpol reproduce")
    if not 1 <= args.seeds <= _MAX_SEED_COUNT:
        raise UserError(f"--seeds must be from 1 to {_MAX_SEED_COUNT}, not {args.seeds}")
    if args.first_seed < 0:
        raise UserError(f"--first_seed must be at least 0, not {args.first_seed}")
    train_flags = argv[separator_index + 1 :]
    _, settings = train.parse_arguments(train_flags)
    if reserved_names := _RESERVED_SETTINGS.intersection(settings):
        raise UserError(f"--{min(reserved_names)} cannot come after --; the experiment sets it")
    return args, train_flags


def _count_remaining_steps(job: pool.Job) -> int:
    """Returns the steps after the job's last score. Raises if it cannot start or resume."""
    _, settings = train.parse_arguments(list(job.flags))
    config = Config(**settings)
    run_directory.check_logdir(job.run_directory)
    if run_directory.is_run_directory(job.run_directory):
        config = config.merge_with_saved(run_directory.read_settings(job.run_directory))
    config.validate_combinations()
    evaluations = curves.select_evaluations(metrics_file.read_records(job.run_directory))
    scored_steps = [step for step, score, _ in evaluations if math.isfinite(score)]
    return max(config.steps - max(scored_steps, default=0), 0)


def _run_and_report_jobs(
    jobs: Sequence[pool.Job], workers: Sequence[pool.WorkerResources]
) -> list[Path]:
    """Prints a line as each job exits, and returns the directories of those that failed."""
    failed_runs = []
    # SystemExit closes the generator, which forwards SIGTERM to the running jobs.
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        with contextlib.closing(pool.run_jobs(jobs, workers)) as results:
            for completed_count, (job, error) in enumerate(results, 1):
                status = f"failed: {error}" if error else "finished"
                print(f"{completed_count}/{len(jobs)} {job.run_directory} {status}", flush=True)
                if error:
                    failed_runs.append(job.run_directory)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    return failed_runs
