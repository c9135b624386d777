"""Greedy evaluation of episodes that have faults."""

import types

import jax.numpy as jnp
import numpy as np

from mjx_catpol.agent.settings import Spaces
from mjx_catpol.train.greedy import GreedyEvaluator
from tests.helpers.toy_envs import EPISODE_LENGTH, DelayedRewardEnv


class ScriptedAgent:
    """Its "weights" are the actions [T, E], so that each episode can select a fault."""

    spaces = Spaces(obs={"state": (DelayedRewardEnv.state_size,)}, action_size=1)

    def init_policy_state(self, batch_size):
        return jnp.int32(0)

    def act(self, weights, time, *_):
        action = weights[time][:, None]
        return time + 1, types.SimpleNamespace(action=action, mode=action[:, None])


class FaultyEnv(DelayedRewardEnv):
    """Earns 1 per step. An action of 1 makes the reward NaN, and one of -1 the state too large."""

    def advance_state(self, state, action):
        state, _ = super().advance_state(state, action)
        target = jnp.where(action[0] == -1, 1e20, state.target)
        return state.replace(target=target), jnp.where(action[0] == 1, jnp.nan, 1.0)


def test_evaluator_scores_only_complete_episodes_and_reports_first_cause():
    actions = np.zeros((EPISODE_LENGTH, 5), np.float32)
    actions[5, 1], actions[-1, 2], actions[5, 3] = 1, -1, np.nan
    actions[5:7, 4] = 1, -1
    rollouts = GreedyEvaluator(FaultyEnv(), ScriptedAgent())(actions, 5, seed=0)
    np.testing.assert_array_equal(rollouts.score, [EPISODE_LENGTH, *[np.nan] * 4])
    assert rollouts.get_complete_scores().tolist() == [EPISODE_LENGTH]
    assert rollouts.count_faults() == {"action": 1, "physics": 1, "reward": 2}
