"""Tests that the loop learns: a task with a known optimum, and cartpole from pixels."""

import numpy as np
import pytest

from mjx_catpol.storage.metrics_file import read_records
from mjx_catpol.train.greedy import GreedyEvaluator
from tests.helpers.runs import start_training
from tests.helpers.toy_envs import EPISODE_LENGTH, REWARD_DELAY, make_toy_loop, run_chunk

pytestmark = pytest.mark.optimized

TOY_SETTINGS = {
    **{"batch_envs": 32, "batch_size": 8, "batch_length": 8, "horizon": 6, "train_every": 16},
    **{"deter_size": 32, "hidden_units": 32, "head_units": 32, "actor_units": 32, "stoch_size": 8},
    **{"model_lr": 3e-3, "actor_lr": 1e-3, "critic_lr": 1e-3, "discount": 0.9, "value_scale": 1},
    **{"prefill_steps": 3000, "prefill_hold": 0, "pretrain_updates": 300, "actor_delay": 300},
    "replay_steps": 30_000,
}
MAIN_JOB_SETTINGS = {
    **{"env": "cartpole_swingup", "obs": "pixels", "preset": "cpu", "batch_envs": 1024},
    **{"steps": 2e6, "log_every": 1e5, "eval_every": 1e5},
}


@pytest.mark.parametrize("policy", ["ste", "gumbel", "gaussian"])
def test_policy_learns_task_with_delayed_rewards(policy):
    loop = make_toy_loop(policy=policy, **TOY_SETTINGS)
    state, _ = run_chunk(loop, loop.init_state(np.uint32(0)), 25_000)
    rollouts = GreedyEvaluator(loop.env, loop.agent)(state.learner.averaged_weights, 32, seed=0)
    target, action = rollouts.record[:, 1:, 0], rollouts.record[:, 1:, 1]
    assert np.abs(action - target).mean() < 0.12
    optimal_score = 0.4 * REWARD_DELAY + (EPISODE_LENGTH - REWARD_DELAY)
    assert rollouts.score.mean() > 0.88 * optimal_score


def start_main_job(directory):
    """Starts the README's training command, with XLA's default flags."""
    return start_training(directory, {"XLA_FLAGS": ""}, **MAIN_JOB_SETTINGS)


def read_scores(directory):
    return [record["eval/score"] for record in read_records(directory) if "eval/score" in record]


@pytest.mark.high_memory
def test_main_job_learns_swingup_from_pixels(tmp_path):
    """Spinning the pole scores about 250. The step at which a run exceeds that varies by CPU."""
    with start_main_job(tmp_path) as process:
        for _ in process.stdout:
            if max(read_scores(tmp_path), default=0) > 400:
                break
        else:
            assert process.wait() == 0, process.stderr.read()
    scores = read_scores(tmp_path)
    assert scores[0] < 250  # The first evaluation precedes the actor's first update.
    assert max(scores) > 400


@pytest.mark.slow
def test_main_job_ends_above_700(tmp_path):
    with start_main_job(tmp_path) as process:
        _, stderr = process.communicate()
    assert process.returncode == 0, stderr
    assert read_scores(tmp_path)[-1] > 700
