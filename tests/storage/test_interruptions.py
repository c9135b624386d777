"""A run whose process is interrupted resumes to the same result as an uninterrupted run."""

import functools
import random
import signal
import sys
import time

import psutil
import pytest

from tests.helpers.runs import (
    assert_runs_equal,
    get_latest_serial,
    read_files,
    read_metrics,
    share_programs,
    start_training,
    train_run,
    wait_for_exit,
    wait_until,
)

TOTAL_STEPS = 60_000
SAVE_EVERY_CHUNK = {"checkpoint_minutes": 1e-9}
# Writes beyond 30 kB fail as on a full disk, but only in the child process.
FILE_SIZE_LIMIT_LAUNCHER = (
    sys.executable,
    "-c",
    "import os, resource, sys; resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000));"
    "os.execv(sys.argv[1], sys.argv[1:])",
)


@pytest.fixture(autouse=True)
def disable_trace_cache():
    """Overrides conftest's fixture, so that this process runs the same programs as its children."""


@pytest.fixture(scope="module")
def get_reference_run(tmp_path_factory):
    """Trains on first use, so at the XLA optimization level of the tests and their children."""
    directory = tmp_path_factory.mktemp("reference")
    with share_programs():
        yield functools.cache(lambda: train_run(directory, steps=TOTAL_STEPS).folder)


def kill_repeatedly(directory, kill_count):
    """Sends every second SIGKILL during a save. Returns how many left a partial checkpoint."""
    rng, partial_count = random.Random(0), 0
    partial_directory = directory / "checkpoints" / "partial"
    for kill_index in range(kill_count):
        with start_training(directory, steps=TOTAL_STEPS, **SAVE_EVERY_CHUNK) as process:
            serial = get_latest_serial(directory) + rng.randint(1, 4)
            wait_until(lambda serial=serial: get_latest_serial(directory) >= serial, process)
            time.sleep(rng.uniform(0, 0.3))
            if kill_index % 2 == 0:
                wait_until((partial_directory / "weights").exists, process)
            process.kill()
            wait_for_exit(process, -signal.SIGKILL)
        partial_count += partial_directory.exists()
    return partial_count


def get_metrics_size(directory):
    path = directory / "metrics.jsonl"
    return path.stat().st_size if path.exists() else 0


@pytest.mark.parametrize(
    ("kill_count", "min_partial_count"), [(3, 1), pytest.param(30, 10, marks=pytest.mark.slow)]
)
def test_sigkill_does_not_change_result(kill_count, min_partial_count, get_reference_run, tmp_path):
    reference_directory = get_reference_run()
    assert kill_repeatedly(tmp_path, kill_count) >= min_partial_count
    with start_training(tmp_path, steps=TOTAL_STEPS, checkpoint_minutes=5) as process:
        wait_for_exit(process)
    assert_runs_equal(tmp_path, reference_directory)


def test_sigterm_sigint_and_full_disk_do_not_change_result(get_reference_run, tmp_path):
    reference_directory = get_reference_run()
    for expected_serial, signal_number in enumerate((signal.SIGTERM, signal.SIGINT), start=1):
        initial_size = get_metrics_size(tmp_path)
        with start_training(tmp_path, steps=TOTAL_STEPS) as process:
            wait_until(lambda size=initial_size: get_metrics_size(tmp_path) > size, process)
            process.send_signal(signal_number)
            stdout, stderr = wait_for_exit(process, 128 + signal_number)
        assert "Saved at step" in stdout and "Traceback" not in stderr
        assert get_latest_serial(tmp_path) == expected_serial

    expected_files = read_files(tmp_path / "checkpoints")
    with start_training(tmp_path, launcher=FILE_SIZE_LIMIT_LAUNCHER, **SAVE_EVERY_CHUNK) as process:
        _, stderr = wait_for_exit(process, 1)
    assert "cannot write to" in stderr and "Traceback" not in stderr
    assert read_files(tmp_path / "checkpoints") == expected_files

    train_run(tmp_path, steps=TOTAL_STEPS, checkpoint_minutes=5)
    assert_runs_equal(tmp_path, reference_directory)


@pytest.mark.slow
@pytest.mark.optimized
def test_host_memory_is_constant_over_long_run(tmp_path):
    """Runs 200 times the steps of the `debug` preset, with about one checkpoint per second."""
    resident_bytes = []
    with start_training(tmp_path, steps=10**7, checkpoint_minutes=0.02) as process:
        wait_until(lambda: get_latest_serial(tmp_path), process)
        for step in (200_000, 2_000_000):
            while read_metrics(tmp_path)[-1]["step"] < step:
                assert process.poll() is None
                time.sleep(0.5)
            resident_bytes.append(psutil.Process(process.pid).memory_info().rss)
    print(f"resident bytes: {resident_bytes}, after {get_latest_serial(tmp_path)} checkpoints")
    assert resident_bytes[1] < 1.03 * resident_bytes[0]
