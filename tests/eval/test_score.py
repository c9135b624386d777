"""Tests scoring a stored run, and acting and predicting with its policy."""

import json
import shutil
import sys

import imageio.v2 as imageio
import jax
import numpy as np
import pytest

import mjx_catpol
from mjx_catpol import UserError, commands, evaluate, load_policy
from mjx_catpol.eval import score
from mjx_catpol.storage.run_directory import warn_if_mujoco_changed
from mjx_catpol.system.dm_control import DM_CONTROL_INSTALL_COMMAND
from mjx_catpol.train.greedy import EvaluationRollouts, GreedyEvaluator
from tests.helpers.runs import FORMAT_1_RUN, inject_reward_faults, read_metrics

RECORDED_DM_CONTROL_SCORE = 69.86  # Of `FORMAT_1_RUN`, in the first episode of seed 0.


@pytest.fixture(scope="module")
def policy():
    return load_policy(FORMAT_1_RUN)


def test_eval_json_matches_logged_score_and_video_is_real_time(tmp_path, capsys):
    video_path = tmp_path / "new directory" / "clip.mp4"
    flags = ["--episodes=2", "--json", f"--video={video_path}"]
    assert commands.main(["eval", str(FORMAT_1_RUN), *flags]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["mean"] == np.mean(result["scores"])
    assert len(set(result["scores"])) == 2
    assert result["mean"] == pytest.approx(read_metrics(FORMAT_1_RUN)[-1]["eval/score"], rel=0.05)
    with imageio.get_reader(video_path) as reader:
        assert (reader.count_frames(), reader.get_meta_data()["fps"]) == (250, 25)
        assert np.abs(reader.get_data(0).astype(int) - reader.get_data(100)).max() > 50


@pytest.mark.usefixtures("opengl")
def test_evaluate_in_dm_control_matches_recorded_score(tmp_path):
    result = evaluate(FORMAT_1_RUN, episodes=1, sim="dm_control", video=tmp_path / "clip.gif")
    assert result.sim == "dm_control"
    assert imageio.imread(tmp_path / "clip.gif").shape[:2] == (256, 256)
    assert result.mean == pytest.approx(RECORDED_DM_CONTROL_SCORE, rel=0.01)


def test_eval_excludes_episodes_with_faults_and_fails_without_others(policy, monkeypatch, capsys):
    def run_episodes(self, weights, episode_count, seed):
        scores, no_faults = 10.0 * np.arange(episode_count), np.zeros((episode_count, 3), bool)
        return inject_reward_faults(EvaluationRollouts(scores, no_faults, None, None, None), 2)

    monkeypatch.setattr(GreedyEvaluator, "__call__", run_episodes)
    monkeypatch.setattr(score, "load_policy", lambda _: policy)
    monkeypatch.setattr(score, "_load_compatible_env", lambda *_, render: None)
    assert commands.main(["eval", str(FORMAT_1_RUN), "--episodes=4", "--json"]) == 0
    output = capsys.readouterr()
    result = json.loads(output.out)
    assert (result["scores"], result["mean"], result["faults"]) == ([20, 30], 25, 2)
    assert result["fault_causes"] == {"action": 0, "physics": 0, "reward": 2}
    assert "non-finite reward: 2" in output.err
    assert commands.main(["eval", str(FORMAT_1_RUN), "--episodes=2"]) == 1
    output = capsys.readouterr()
    assert not output.out and "no score" in output.err


def test_eval_without_dm_control_fails_before_loading_policy(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "dm_control", None)
    monkeypatch.setattr(score, "load_policy", lambda _: pytest.fail("the policy was loaded"))
    assert commands.main(["eval", str(FORMAT_1_RUN), "--sim", "dm_control"]) == 2
    assert DM_CONTROL_INSTALL_COMMAND in capsys.readouterr().err


@pytest.mark.slow
def test_eval_pictures_writes_three_figures(tmp_path):
    output_directory = tmp_path / "a b"
    flags = ["--episodes=2", f"--pictures={output_directory}"]
    assert commands.main(["eval", str(FORMAT_1_RUN), *flags]) == 0
    for filename in ("prediction.png", "modes.png", "behaviours.png"):
        assert imageio.imread(output_directory / filename).std() > 20


def test_prediction_depends_on_context_and_on_earlier_actions(policy):
    predict_observations = jax.jit(policy.agent.predict_observations)

    def predict_frames(context, actions):
        return np.array(
            predict_observations(policy.weights, {"pixels": context}, actions)["pixels"]
        )

    contexts = np.random.default_rng(0).integers(256, size=(2, 3, 64, 64, 3), dtype=np.uint8)
    zero_actions, changed_actions = np.zeros((6, 1)), np.array([[0.0]] * 4 + [[1.0]] * 2)
    baseline = predict_frames(contexts[0], zero_actions)
    assert (baseline != predict_frames(contexts[1], zero_actions)).any((1, 2, 3)).all()
    is_changed = (baseline != predict_frames(contexts[0], changed_actions)).any((1, 2, 3))
    assert is_changed.tolist() == [False] * 4 + [True] * 2


def test_policy_acts_on_single_and_batched_observations(policy):
    env = mjx_catpol.load(policy.config.env, action_repeat=policy.config.action_repeat)
    obs = jax.jit(env.reset)(jax.random.key(0)).obs
    action, memory = policy.act(obs)
    assert action.shape == (1,)
    assert abs(action.item()) <= 1
    batch = {"pixels": np.stack([obs["pixels"]] * 3)}
    actions, batch_memory = policy.act(batch, policy.reset(3))
    np.testing.assert_allclose(actions, np.stack([action] * 3), atol=1e-5)
    sampled_actions, _ = policy.act(batch, batch_memory, jax.random.key(1))
    assert len(np.unique(sampled_actions)) == 3
    _, next_memory = policy.act(obs, memory)
    assert not np.array_equal(next_memory.latent.deter, memory.latent.deter)
    # A policy trained on pixels ignores `obs["state"]`, which brax's interface always includes.
    action_with_nan_state, _ = policy.act(obs | {"state": np.full(5, np.nan)})
    np.testing.assert_array_equal(action_with_nan_state, action)


@pytest.mark.parametrize(
    ("obs", "expected_message"),
    [
        ({"state": np.zeros(5)}, "'pixels'"),
        ({"pixels": np.zeros((3, 64, 64), np.uint8)}, r"\(64, 64, 3\)"),
        ({"pixels": np.zeros((64, 64, 3))}, "uint8"),
    ],
)
def test_policy_rejects_invalid_observation(policy, obs, expected_message):
    with pytest.raises(UserError, match=expected_message):
        policy.act(obs)


def test_opening_run_does_not_execute_its_task_file(tmp_path, capsys):
    run = shutil.copytree(FORMAT_1_RUN, tmp_path / "run")
    marker_path = tmp_path / "executed"
    (run / "task.py").write_text(f"open({str(marker_path)!r}, 'w').close()")
    config = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps(config | {"env": str(run / "task.py")}))
    policy = load_policy(run)
    assert policy.step == read_metrics(run)[-1]["step"]
    with pytest.raises(UserError, match=r"unknown task '<task file task\.py>'"):
        mjx_catpol.load(policy.config.env)
    for command in (["eval"], ["train", "--logdir"], ["train", "--config"]):
        assert commands.main([*command, str(run)]) == 2
        assert "name it with --env" in capsys.readouterr().err
    assert not marker_path.exists()


def test_mujoco_version_change_prints_warning(tmp_path, capsys):
    config = json.loads((FORMAT_1_RUN / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"versions": {"mujoco": "1.0"}}))
    warn_if_mujoco_changed(tmp_path)
    assert "trained with MuJoCo 1.0" in capsys.readouterr().err
