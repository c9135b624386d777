"""`fit`: its outputs, resuming, and the errors that stop a run."""

import functools
import json
import shutil
from unittest import mock

import jax
import mujoco
import numpy as np
import pytest

from mjx_catpol import Config, UserError, commands, fit, load_policy
from mjx_catpol.agent.dreamer.agent import DreamerAgent
from mjx_catpol.errors import RunError
from mjx_catpol.storage import checkpoints, run_directory
from mjx_catpol.storage.checkpoints import CheckpointStore
from mjx_catpol.storage.migrations import FORMAT, FORMAT_KEY
from mjx_catpol.train import memory
from mjx_catpol.train import run as driver
from mjx_catpol.train.greedy import GreedyEvaluator
from mjx_catpol.train.loop import TrainingLoop
from tests.helpers.runs import (
    FIXTURE_DIRECTORY,
    assert_runs_equal,
    flip_checkpoint_bit,
    get_latest_serial,
    inject_reward_faults,
    read_files,
    read_metrics,
    restore_run,
    share_programs,
    train_run,
)
from tests.helpers.toy_envs import DelayedRewardEnv


@pytest.fixture(autouse=True, scope="module")
def train_once(tmp_path_factory):
    """Trains on first use, so at the XLA optimization level of the tests."""

    @functools.cache
    def train_in_stages(*step_counts):
        directory = tmp_path_factory.mktemp("run")
        return [train_run(directory, steps=steps) for steps in step_counts][-1]

    with share_programs():
        yield train_in_stages


@pytest.fixture
def reference(train_once):
    """The result of an uninterrupted run of 12,000 steps."""
    return train_once(12_000)


@pytest.fixture
def directory(train_once, tmp_path):
    """A run with checkpoints at 4,000 and 8,000 steps. Its path has special characters."""
    return shutil.copytree(train_once(4000, 8000).folder, tmp_path / r"a\b [bold]run")


def test_fit_writes_config_metrics_and_checkpoint(reference):
    saved_config = json.loads((reference.folder / "config.json").read_text())
    assert saved_config["versions"]["mujoco"] == mujoco.__version__
    assert saved_config["preset"] == "debug"
    metrics_text = (reference.folder / "metrics.jsonl").read_text()
    lines = [json.loads(line) for line in metrics_text.splitlines()]
    assert [line["step"] // 1000 for line in lines] == list(range(1, 13))
    required_keys = {"updates", "seconds", "mode/entropy", "mode/usage"}
    assert all(required_keys <= line.keys() for line in lines)
    assert [line["step"] // 1000 for line in lines if "eval/score" in line] == [4, 8, 12]
    assert any("episode/score" in line for line in lines)
    assert (reference.step, reference.score) == (lines[-1]["step"], lines[-1]["eval/score"])
    assert b"eval/score" in next(reference.folder.glob("events.out.tfevents.*")).read_bytes()
    assert CheckpointStore(reference.folder).find_latest_valid().counters.step == reference.step


def test_resumed_run_equals_reference_and_traces_once(reference, directory, monkeypatch):
    monkeypatch.setattr(driver, "TrainingLoop", TrainingLoop)  # Bypasses `share_programs`.
    with mock.patch.object(
        DreamerAgent, "update", autospec=True, side_effect=DreamerAgent.update
    ) as traced_update:
        fit(Config(logdir=directory, steps=12_000))  # All other settings come from config.json.
    assert traced_update.call_count == 1
    assert_runs_equal(directory, reference.folder)
    assert json.loads((directory / "config.json").read_text())["steps"] == 12_000


def test_finished_run_is_not_modified(directory):
    expected_files = read_files(directory)
    assert train_run(directory).score == read_metrics(directory)[-1]["eval/score"]
    assert read_files(directory) == expected_files


def test_resume_rejects_changes_to_immutable_settings(directory):
    expected_files = read_files(directory)
    with pytest.raises(UserError, match=r"--batch_envs 16 \(the run has 8\), --policy gumbel"):
        train_run(directory, batch_envs=16, policy="gumbel")
    assert read_files(directory) == expected_files


def test_commands_reject_newer_format(directory, capsys):
    config_path = directory / "config.json"
    document = json.loads(config_path.read_text()) | {FORMAT_KEY: FORMAT + 1}
    config_path.write_text(json.dumps(document))
    for command in (["train", "--logdir"], ["eval"], ["train", "--config"]):
        assert commands.main([*command, str(directory)]) == 2
        assert "newer mjx-catpol" in capsys.readouterr().err


def test_fit_rejects_locked_directory(directory):
    lock = run_directory.acquire_lock(directory)
    with pytest.raises(UserError, match="another process"):
        train_run(directory, steps=12_000)
    lock.release()


def delete_weights(checkpoint_directory):
    shutil.rmtree(checkpoint_directory / "weights")


def truncate_manifest(checkpoint_directory):
    (checkpoint_directory / "seal.json").write_text("")


def edit_manifest_step(checkpoint_directory):
    path = checkpoint_directory / "seal.json"
    path.write_text(path.read_text().replace('"step": 8', '"step": 9'))


@pytest.mark.parametrize(
    "corrupt_checkpoint",
    [flip_checkpoint_bit, delete_weights, truncate_manifest, edit_manifest_step],
)
def test_corrupt_checkpoints_are_detected(corrupt_checkpoint, directory, capsys):
    corrupt_checkpoint(directory / "checkpoints" / "000002")
    assert CheckpointStore(directory).find_latest_valid().path.name == "000001"
    assert "000002 is corrupt" in capsys.readouterr().err
    flip_checkpoint_bit(directory / "checkpoints" / "000001")
    expected_files = read_files(directory)
    with pytest.raises(UserError, match="every checkpoint"):
        train_run(directory, steps=12_000)
    assert read_files(directory) == expected_files


def test_resume_falls_back_to_previous_checkpoint(reference, directory, capsys):
    flip_checkpoint_bit(directory / "checkpoints" / "000002")
    capsys.readouterr()
    train_run(directory, steps=12_000)
    output = capsys.readouterr()
    assert "corrupt" in output.err and "Resuming from step 4,0" in output.out
    assert_runs_equal(directory, reference.folder)
    assert len((directory / "metrics.dropped.jsonl").read_text().splitlines()) == 4


def test_counters_exceed_int32_range(directory):
    initial_step, initial_updates = 2**31 - 100, 2**31 - 1
    store = CheckpointStore(directory)
    counters = store.find_latest_valid().counters
    counters.step = counters.logged_step = initial_step
    counters.updates = initial_updates
    store.save_state(restore_run(directory)[1], counters)
    for steps in (2**31 + 500, 2**31 + 2000):
        result = train_run(directory, steps=steps)
        assert steps <= result.step == read_metrics(directory)[-1]["step"] < steps + 32
        assert abs(result.updates - initial_updates - (result.step - initial_step) / 128) <= 1


@pytest.mark.parametrize(
    ("checkpoint_minutes", "expected_cause"), [("5", "non-finite gradients"), ("1e-9", "weights")]
)
def test_diverged_run_fails_and_keeps_checkpoints(
    checkpoint_minutes, expected_cause, directory, monkeypatch, capsys
):
    restore_state = checkpoints.restore_state

    def fill_with_nan(array):
        return jax.device_put(np.full(array.shape, np.nan, array.dtype), array.sharding)

    def restore_with_nan_weights(*args):
        state = restore_state(*args)
        weights = jax.tree.map(fill_with_nan, state.learner.weights)
        return state.replace(learner=state.learner.replace(weights=weights))

    monkeypatch.setattr(checkpoints, "restore_state", restore_with_nan_weights)
    expected_files = read_files(directory / "checkpoints")
    flags = [f"--logdir={directory}", "--steps=1e6", f"--checkpoint_minutes={checkpoint_minutes}"]
    assert commands.main(["train", *flags]) == 1
    assert expected_cause in capsys.readouterr().err
    assert read_files(directory / "checkpoints") == expected_files


def test_persistent_faults_stop_run_and_name_cause(tmp_path, monkeypatch):
    class NanRewardEnv(DelayedRewardEnv):
        def advance_state(self, state, action):
            return state, np.nan * action[0]

    monkeypatch.setattr(driver, "load_env", lambda *_: NanRewardEnv())
    with pytest.raises(
        RunError, match=r"\(training episodes cut short by a non-finite reward: \d+\)"
    ):
        train_run(tmp_path)
    assert get_latest_serial(tmp_path) == 0


def patch_evaluation_faults(monkeypatch, fault_count):
    run_episodes = GreedyEvaluator.__call__
    monkeypatch.setattr(
        GreedyEvaluator,
        "__call__",
        lambda *args: inject_reward_faults(run_episodes(*args), fault_count),
    )


def test_score_excludes_episodes_with_faults(directory, monkeypatch, capsys):
    patch_evaluation_faults(monkeypatch, 1)
    result = train_run(directory, steps=8100)
    record, output = read_metrics(directory)[-1], capsys.readouterr()
    assert result.score == record["eval/score"] > 0 == record["eval/score_std"]
    assert record["faults/eval"] == record["faults/eval_reward"] == 1
    assert "without 1 of its episodes" in output.out
    assert "whole run, evaluation episodes cut short by a non-finite reward: 1" in output.err


def test_run_without_complete_episode_is_saved_and_fails(directory, monkeypatch, capsys):
    patch_evaluation_faults(monkeypatch, 2)
    assert commands.main(["train", f"--logdir={directory}", "--steps=8100"]) == 1
    output = capsys.readouterr()
    assert "Score" not in output.out
    assert "has no score" in output.err and "non-finite reward: 2" in output.err
    assert read_metrics(directory)[-1]["eval/score"] is None
    assert get_latest_serial(directory) == 3


@pytest.mark.parametrize("fixture_name", [None, "run_format_1", "run_format_2"])
def test_run_with_deleted_checkpoints_is_rejected(fixture_name, directory, tmp_path):
    if fixture_name:
        directory = shutil.copytree(FIXTURE_DIRECTORY / fixture_name, tmp_path / "run")
    shutil.rmtree(directory / "checkpoints")
    expected_files = read_files(directory)
    for open_run in (lambda: fit(Config(logdir=directory)), lambda: load_policy(directory)):
        with pytest.raises(UserError, match=r"checkpoints of the run .* are missing"):
            open_run()
    assert read_files(directory) == expected_files


def test_run_killed_before_first_checkpoint_restarts(train_once, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(CheckpointStore, "save_state", mock.Mock(side_effect=SystemExit))
        train_run(tmp_path, steps=4000)
    dropped_text = (tmp_path / "metrics.jsonl").read_text()
    train_run(tmp_path, steps=4000)
    assert "moved 4 later or partial lines" in capsys.readouterr().err
    assert (tmp_path / "metrics.dropped.jsonl").read_text() == dropped_text
    assert read_metrics(tmp_path) == read_metrics(train_once(4000, 8000).folder)[:4]


def test_finished_run_with_truncated_log_is_evaluated_again(directory):
    expected_score = read_metrics(directory)[-1]["eval/score"]
    path = directory / "metrics.jsonl"
    path.write_bytes(path.read_bytes()[:-40])
    assert train_run(directory).score == expected_score
    assert [record["step"] // 1000 for record in read_metrics(directory)] == list(range(1, 9))


def test_oversized_frames_are_rejected_before_environment_is_built(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "get_available_bytes", lambda *_: 50 * 10**9)
    monkeypatch.setattr(driver, "load_env", lambda *_: pytest.fail("the environment was built"))
    with pytest.raises(UserError, match="--image_size, --batch_envs"):
        train_run(tmp_path, obs="pixels", image_size=4096, batch_envs=1024)


def test_time_limit_ends_with_evaluation_and_is_not_inherited(directory):
    assert train_run(directory, steps=12_000, minutes=1e-6).step < 12_000
    assert "eval/score" in read_metrics(directory)[-1]
    assert get_latest_serial(directory) == 3
    assert train_run(directory).step >= 12_000


def test_compiled_memory_is_checked_before_any_write(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "get_available_bytes", lambda *_: 200_000)
    with (
        mock.patch.object(
            memory, "check_compiled_memory", wraps=memory.check_compiled_memory
        ) as check_compiled_memory,
        pytest.raises(UserError, match=r"needs at least [\d,]+ bytes.*--batch_envs"),
    ):
        train_run(tmp_path / "run")
    check_compiled_memory.assert_called_once()  # The estimate alone is below the limit.
    assert not list(tmp_path.iterdir())


def test_fit_writes_profile_and_offline_wandb_log(directory, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    train_run(directory, steps=9000, profile=True, wandb="tests")
    assert list(directory.glob("profile/**/*.xplane.pb"))
    assert b"eval/score" in next(directory.glob("wandb/offline-run-*/*.wandb")).read_bytes()
