"""Runs training jobs in parallel child processes, each on one GPU or a subset of the cores."""

import concurrent.futures
import dataclasses
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import NamedTuple

from mjx_catpol.system import host
from mjx_catpol.system.child_process import get_last_error_line, make_child_environment

_BYTES_PER_CPU_JOB = 8 * 10**9  # The peak memory of the largest preset, with a margin.
_COUNT_GPUS_SCRIPT = "import jax; print(sum(device.platform == 'gpu' for device in jax.devices()))"


@dataclasses.dataclass(frozen=True)
class Job:
    """One training run.

    Attributes:
      run_directory: The value of `--logdir` in `flags`.
      flags: The arguments of `mjx-catpol train`.
    """

    run_directory: Path
    flags: tuple[str, ...]


class JobResult(NamedTuple):
    """A job that has exited, with the last line of its standard error if it failed."""

    job: Job
    error: str | None


@dataclasses.dataclass(frozen=True)
class WorkerResources:
    """The hardware of a worker, which runs one job at a time.

    Attributes:
      gpu_id: The value of `CUDA_VISIBLE_DEVICES`. The empty string hides every GPU.
      cores: The CPU affinity. The empty tuple inherits that of this process.
    """

    gpu_id: str = ""
    cores: tuple[int, ...] = ()


def find_gpu_workers() -> list[WorkerResources]:
    """Returns one worker for each GPU that JAX can use."""
    # A child process counts them, because JAX preallocates memory on the GPUs that it initializes.
    process = subprocess.run(
        [sys.executable, "-P", "-c", _COUNT_GPUS_SCRIPT], capture_output=True, text=True, check=True
    )
    gpu_count = int(process.stdout.split()[-1])
    visible_ids = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpu_ids = visible_ids.split(",")[:gpu_count] if visible_ids else map(str, range(gpu_count))
    return [WorkerResources(gpu_id=gpu_id) for gpu_id in gpu_ids]


def partition_cores(job_count: int) -> list[WorkerResources]:
    """Divides the cores among as many workers as `job_count`, the cores and the memory allow.

    Separate jobs use several cores more efficiently than one job does. A system without CPU
    affinity gets one worker.
    """
    if not hasattr(os, "sched_getaffinity"):
        return [WorkerResources()]
    cores = tuple(sorted(os.sched_getaffinity(0)))
    memory_limit = host.get_usable_memory_bytes() // _BYTES_PER_CPU_JOB
    worker_count = max(min(job_count, len(cores), memory_limit), 1)
    return [WorkerResources(cores=cores[index::worker_count]) for index in range(worker_count)]


def run_jobs(jobs: Sequence[Job], workers: Sequence[WorkerResources]) -> Generator[JobResult]:
    """Runs `jobs` on `workers`, and yields their results in order of completion.

    Closing the generator cancels the pending jobs, sends SIGTERM to the running ones, and waits
    for them to save a checkpoint and exit.
    """
    idle_workers: queue.SimpleQueue[WorkerResources] = queue.SimpleQueue()
    for worker in workers:
        idle_workers.put(worker)
    processes: list[subprocess.Popen[str]] = []
    is_closing = threading.Event()

    def run_job(job: Job) -> JobResult:
        worker = idle_workers.get()
        try:
            if worker.cores:
                os.sched_setaffinity(0, worker.cores)  # Of this thread; its child inherits it.
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "mjx_catpol", "train", *job.flags],
                env=make_child_environment(CUDA_VISIBLE_DEVICES=worker.gpu_id),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
            )
            processes.append(process)
            if is_closing.is_set():  # It started after the others were terminated.
                process.terminate()
            _, stderr = process.communicate()
            error = get_last_error_line(stderr, process.returncode) if process.returncode else None
            return JobResult(job, error)
        finally:
            idle_workers.put(worker)

    executor = concurrent.futures.ThreadPoolExecutor(len(workers))
    try:
        futures = [executor.submit(run_job, job) for job in jobs]
        for future in concurrent.futures.as_completed(futures):
            yield future.result()
    finally:
        is_closing.set()
        executor.shutdown(wait=False, cancel_futures=True)
        for process in processes:
            process.terminate()
        executor.shutdown()
