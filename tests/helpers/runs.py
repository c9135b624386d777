"""Helpers for tests of complete runs. They share one configuration, so that it compiles once."""

import contextlib
import functools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from mjx_catpol import Config, fit
from mjx_catpol.backend import CPU_BACKEND
from mjx_catpol.config.settings import FIELDS
from mjx_catpol.storage import array_trees, checkpoints, run_directory
from mjx_catpol.storage.faults import EVALUATION_FAULT_CAUSES
from mjx_catpol.train import factories
from mjx_catpol.train import run as driver
from mjx_catpol.train.loop import WorkCounts
from tests.helpers.assertions import assert_trees_equal

PROJECT_ROOT = Path(__file__).parents[2]
FIXTURE_DIRECTORY = PROJECT_ROOT / "tests" / "fixtures"
FORMAT_1_RUN = FIXTURE_DIRECTORY / "run_format_1"
SHARED_SETTINGS = {"preset": "debug", "obs": "state", "log_every": 1000, "eval_every": 4000}
TIMEOUT_SECONDS = 200


def train_run(directory, **settings):
    """Calls `fit` in this process, with `SHARED_SETTINGS` as defaults."""
    return fit(Config(**SHARED_SETTINGS | {"logdir": directory} | settings))


@contextlib.contextmanager
def share_programs():
    """Makes `fit` reuse its environment, loop and evaluator, which JAX then traces only once.

    Two calls share them if they differ only in settings that the host reads, such as `steps`.
    """
    program_settings = ["precision", "devices"] + [
        name for name, field in FIELDS.items() if not field.metadata.get("mutable_on_resume")
    ]

    def cache_by_settings(factory):
        instances = {}

        def get_instance(config, *args):
            key = (*(getattr(config, name) for name in program_settings), *args)
            if key not in instances:
                instances[key] = factory(config, *args)
            return instances[key]

        return get_instance

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "load_env", cache_by_settings(driver.load_env))
        patch.setattr(driver, "TrainingLoop", cache_by_settings(driver.TrainingLoop))
        patch.setattr(driver, "GreedyEvaluator", functools.cache(driver.GreedyEvaluator))
        yield


def restore_run(directory):
    """Returns the loop that `fit` builds for a run, and the state in its latest checkpoint."""
    config = Config(**run_directory.read_settings(directory))
    env, mesh = driver.load_env(config, CPU_BACKEND), factories.make_mesh(config, CPU_BACKEND)
    loop = driver.TrainingLoop(config, env, mesh, CPU_BACKEND)
    checkpoint = checkpoints.CheckpointStore(directory).find_latest_valid()
    abstract_state = loop.get_abstract_inputs()[0].replace(frames=None)
    return loop, checkpoints.restore_state(checkpoint, abstract_state)


def compute_next_update(loop, state):
    """Runs `loop` for one update, and returns the change of each parameter by name."""
    before = jax.tree.map(np.array, array_trees.flatten_by_name(state.learner.weights.params))
    limits = WorkCounts(steps=loop.config.train_every, ticks=10**6, updates=1)
    compiled_chunk = loop.run_chunk.lower(*loop.get_abstract_inputs()).compile()
    state, completed = compiled_chunk(loop.restore_cache(state), jax.tree.map(np.int32, limits))
    assert int(completed.updates) == 1
    after = jax.device_get(array_trees.flatten_by_name(state.learner.weights.params))
    return {name: after[name] - before[name] for name in before}


@contextlib.contextmanager
def start_training(directory, environment=None, launcher=(), **settings):
    """Yields a child process that runs `train/main.py`, and kills it on exit.

    Args:
      directory: The run directory.
      environment: Additional environment variables.
      launcher: A command that receives the training command as its arguments.
      **settings: Flags, with `SHARED_SETTINGS` as defaults.
    """
    flags = [
        f"--{name}" if value is True else f"--{name}={value}"
        for name, value in (SHARED_SETTINGS | {"logdir": directory} | settings).items()
    ]
    with subprocess.Popen(
        [*launcher, sys.executable, PROJECT_ROOT / "train" / "main.py", *flags],
        env=os.environ | {"JAX_PLATFORMS": "cpu"} | (environment or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_exit(process, status=0):
    """Asserts that `process` exits with `status`, and returns its stdout and stderr."""
    stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == status, stdout + stderr
    return stdout, stderr


def wait_until(condition, process):
    """Polls `condition`, and fails on a timeout or if `process` exits first."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.003)


def get_latest_serial(directory):
    """Returns the serial number of the latest checkpoint, or 0."""
    names = (path.name for path in directory.glob("checkpoints/*"))
    return max((int(name) for name in names if name.isdecimal()), default=0)


def read_metrics(directory):
    """Returns the lines of `metrics.jsonl`, without the nondeterministic key "seconds"."""
    lines = map(json.loads, (directory / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if key != "seconds"} for line in lines]


def read_arrays(directory):
    """Returns every array of the latest checkpoint by stored name, read with orbax alone."""
    path = checkpoints.CheckpointStore(directory).find_latest_valid().path
    checkpointer = ocp.PyTreeCheckpointer()
    arrays = {}
    for item in ("weights", "rest"):
        with array_trees.make_orbax_path(path / item) as item_path:
            metadata = checkpointer.metadata(item_path).item_metadata.tree
            restore_args = jax.tree.map(
                lambda _: ocp.RestoreArgs(restore_type=np.ndarray), metadata
            )
            arrays |= checkpointer.restore(item_path, restore_args=restore_args)
    return arrays


def read_files(directory):
    """Returns the contents of every file but the lock file, by relative path."""
    return {
        path.relative_to(directory): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and path.name != ".lock"
    }


def flip_checkpoint_bit(checkpoint_directory):
    """Corrupts a checkpoint by flipping one bit of its largest file."""
    files = (path for path in checkpoint_directory.rglob("*") if path.is_file())
    largest_file = max(files, key=lambda path: path.stat().st_size)
    contents = bytearray(largest_file.read_bytes())
    contents[len(contents) // 2] ^= 1
    largest_file.write_bytes(contents)


def assert_runs_equal(actual_directory, expected_directory):
    """Asserts that two runs have bitwise identical latest checkpoints and metrics."""
    assert_trees_equal(read_arrays(actual_directory), read_arrays(expected_directory))
    assert read_metrics(actual_directory) == read_metrics(expected_directory)


def assert_replay_extends(later_arrays, earlier_arrays):
    """Asserts that replay still holds the rows of an earlier checkpoint, before it wraps."""
    row_count = int(earlier_arrays["replay.head"])
    np.testing.assert_array_equal(
        later_arrays["replay.rows.record"][:, :row_count],
        earlier_arrays["replay.rows.record"][:, :row_count],
    )


def inject_reward_faults(rollouts, fault_count):
    """Returns `EvaluationRollouts` whose first `fault_count` episodes have a reward fault."""
    score, fault = rollouts.score.copy(), rollouts.fault.copy()
    score[:fault_count], fault[:fault_count, EVALUATION_FAULT_CAUSES.index("reward")] = np.nan, True
    return rollouts.replace(score=score, fault=fault)
