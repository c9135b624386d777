"""Tests the assignment of cores to parallel training jobs."""

import os

import pytest

from mjx_catpol.experiments import pool


@pytest.mark.parametrize(
    ("job_count", "memory_gigabytes", "expected_cores"),
    [
        (9, 100, [(1,), (2,), (4,), (7,)]),
        (2, 100, [(1, 4), (2, 7)]),
        (9, 20, [(1, 4), (2, 7)]),
        (9, 1, [(1, 2, 4, 7)]),
    ],
)
def test_partition_cores_is_limited_by_jobs_and_memory(
    job_count, memory_gigabytes, expected_cores, monkeypatch
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {7, 4, 2, 1}, raising=False)
    monkeypatch.setattr(pool.host, "get_usable_memory_bytes", lambda: memory_gigabytes * 10**9)
    assert [worker.cores for worker in pool.partition_cores(job_count)] == expected_cores


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs CPU affinity")
def test_run_jobs_sets_affinity_of_child_only(tmp_path, monkeypatch):
    # The child reports its affinity as an error, before it imports anything.
    (tmp_path / "sitecustomize.py").write_text(
        "import os; os.write(2, str(os.sched_getaffinity(0)).encode()); os._exit(1)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    job, parent_cores = pool.Job(tmp_path, flags=()), os.sched_getaffinity(0)
    results = list(pool.run_jobs([job], [pool.WorkerResources(cores=(max(parent_cores),))]))
    assert results == [pool.JobResult(job, error=str({max(parent_cores)}))]
    assert os.sched_getaffinity(0) == parent_cores
