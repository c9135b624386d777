"""Stored runs of every format restore exactly, and continue as the code that wrote them did."""

import gc
import json
import re
import shutil

import jax
import numpy as np
import pytest

from mjx_catpol import Config, fit, load_policy
from mjx_catpol.storage.array_trees import flatten_by_name
from mjx_catpol.storage.checkpoints import CheckpointStore
from mjx_catpol.storage.migrations import FORMAT, FORMAT_KEY
from tests.helpers.assertions import assert_trees_equal
from tests.helpers.runs import (
    FIXTURE_DIRECTORY,
    assert_replay_extends,
    assert_runs_equal,
    compute_next_update,
    flip_checkpoint_bit,
    read_arrays,
    read_metrics,
    restore_run,
    share_programs,
)

VARIANT_NAMES = ["run_format_2_conv", "run_format_2_muon"]
FIXTURE_NAMES = [*VARIANT_NAMES, "run_format_1", "run_format_2", "run_format_3", "run_format_4"]
# Of each parameter's change, in the L2 norm. From jax 0.10.2 to 0.12.2 the largest error is 7e-4.
UPDATE_RTOL = 5e-3
# Written independently of `migrations`: swapping two arrays of one shape must fail a test.
CURRENT_NAMES = {
    r"(?=params\.|moments\.)": "learner.averaged_weights.",
    r"collector\.episodes\.sim\b": "collector.episodes.env_state",
    r"collector\.episodes\.spare\b": "collector.episodes.reset_state",
    r"collector\.episodes\.spent$": "collector.episodes.reset_state_used",
    r"collector\.episodes\.over$": "collector.episodes.needs_reset",
    r"collector\.episodes\.cut$": "collector.episodes.step_limit",
    r"collector\.episodes\.next_cut$": "collector.episodes.next_step_limit",
    r"collector\.latest\b": "collector.last_transition",
    r"collector\.latent\b": "collector.policy_state",
    r"tally\.metrics\b": "metrics.update_sums",
    r"tally\.applied$": "metrics.applied_count",
    r"tally\.skipped$": "metrics.skipped_count",
    r"tally\.score$": "metrics.score_sum",
    r"tally\.episodes$": "metrics.episode_count",
    r"tally\.faults$": "metrics.fault_count",
    r"schedule\.prefill$": "schedule.prefill_ticks_left",
    r"schedule\.owed$": "schedule.pending_step_count",
    r"schedule\.faulty_in_a_row$": "schedule.consecutive_fault_count",
}


@pytest.fixture(autouse=True, scope="module")
def shared_programs():
    with share_programs():
        yield


def get_current_name(stored_name):
    for pattern, replacement in CURRENT_NAMES.items():
        if match := re.match(pattern, stored_name):
            return replacement + stored_name[match.end() :]
    return stored_name


def read_config(directory):
    return json.loads((directory / "config.json").read_text())


def test_fixtures_cover_every_format():
    formats = {read_config(FIXTURE_DIRECTORY / name)[FORMAT_KEY] for name in FIXTURE_NAMES}
    assert formats == set(range(1, FORMAT + 1))


@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_restore_state_returns_every_stored_array(name):
    stored_arrays = read_arrays(FIXTURE_DIRECTORY / name)
    expected = {get_current_name(key): array for key, array in stored_arrays.items()}
    assert len(expected) == len(stored_arrays)
    if read_config(FIXTURE_DIRECTORY / name)[FORMAT_KEY] < 3:
        expected["metrics.reward_fault_count"] = np.int32(0)
    _, state = restore_run(FIXTURE_DIRECTORY / name)
    assert_trees_equal(flatten_by_name(state), expected)


@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_restored_state_reproduces_next_update(name):
    """Detects misaligned optimizer moments, which have the correct shapes."""
    actual = compute_next_update(*restore_run(FIXTURE_DIRECTORY / name))
    if name in VARIANT_NAMES:  # No later test uses these programs.
        jax.clear_caches()
        gc.collect()
    with np.load(FIXTURE_DIRECTORY / "next_update" / f"{name}.npz") as archive:
        expected = dict(archive)
    assert actual.keys() == expected.keys()
    for parameter, expected_change in expected.items():
        error = np.linalg.norm(actual[parameter] - expected_change)
        assert error <= UPDATE_RTOL * np.linalg.norm(expected_change), parameter


@pytest.mark.parametrize(
    ("version", "settle_updates"), [(1, None), (2, 6000), (3, 6000), (4, None)]
)
def test_fit_resumes_each_format(version, settle_updates, tmp_path):
    directory = shutil.copytree(FIXTURE_DIRECTORY / f"run_format_{version}", tmp_path / "run")
    stored_metrics, stored_arrays = read_metrics(directory), read_arrays(directory)
    target_step = stored_metrics[-1]["step"] + 200
    result = fit(Config(logdir=directory, steps=target_step))
    assert result.step >= target_step and result.updates > stored_metrics[-1]["updates"]
    assert read_metrics(directory)[:-1] == stored_metrics
    assert stored_arrays["replay.head"] > 20
    assert_replay_extends(read_arrays(directory), stored_arrays)
    assert CheckpointStore(directory).find_latest_valid().format_version == FORMAT
    assert read_config(directory)[FORMAT_KEY] == FORMAT
    assert read_config(directory)["settle_updates"] == settle_updates


def test_fit_falls_back_to_checkpoint_of_older_format(tmp_path, capsys):
    expected_directory = shutil.copytree(FIXTURE_DIRECTORY / "run_format_2", tmp_path / "expected")
    stored_step = read_metrics(expected_directory)[-1]["step"]
    fit(Config(logdir=expected_directory, steps=stored_step + 200))
    directory = shutil.copytree(expected_directory, tmp_path / "run")
    flip_checkpoint_bit(directory / "checkpoints" / "000002" / "weights")
    assert read_config(directory)[FORMAT_KEY] == FORMAT
    assert CheckpointStore(directory).find_latest_valid().format_version == 2

    assert load_policy(directory).step == stored_step
    capsys.readouterr()
    fit(Config(logdir=directory))
    assert f"Resuming from step {stored_step:,}" in capsys.readouterr().out
    assert_runs_equal(directory, expected_directory)
