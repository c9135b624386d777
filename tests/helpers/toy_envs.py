"""A minimal `Environment` with a known optimal policy, and a training loop on it."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from mjx_catpol.backend import CPU_BACKEND
from mjx_catpol.config.settings import Config
from mjx_catpol.train.factories import make_mesh
from mjx_catpol.train.loop import TrainingLoop, WorkCounts

REWARD_DELAY = 3  # In agent steps.
EPISODE_LENGTH = 40  # In control steps.


class DelayedRewardState(struct.PyTreeNode):
    target: jax.Array  # []
    action_history: jax.Array  # [REWARD_DELAY], newest first
    steps: jax.Array  # []


class DelayedRewardEnv:
    """Each action earns 1 - |action - target| per control step, `REWARD_DELAY` actions later.

    The target is -0.6 or 0.6 for an entire episode, so a policy that ignores it earns at most 0.4
    per step. A record is [target, *action_history, steps], and the observation omits `steps`.
    """

    action_size, state_size, record_size = 1, 1 + REWARD_DELAY, 2 + REWARD_DELAY
    obs_keys, image_shape = ("state",), (64, 64, 3)
    episode_length = EPISODE_LENGTH

    def __init__(self, action_repeat=1):
        self.action_repeat = action_repeat
        self.agent_steps = math.ceil(self.episode_length / action_repeat)

    def init_state(self, key):
        return DelayedRewardState(
            target=0.6 * jax.random.rademacher(key, (), jnp.float32),
            action_history=jnp.zeros(REWARD_DELAY),
            steps=jnp.int32(0),
        )

    def advance_state(self, state, action):
        steps = jnp.minimum(state.steps + self.action_repeat, self.episode_length)
        reward = (steps - state.steps) * (1 - jnp.abs(state.action_history[-1] - state.target))
        action_history = jnp.concatenate([action, state.action_history[:-1]])
        return state.replace(action_history=action_history, steps=steps), reward

    def record(self, state):
        parts = [state.target[None], state.action_history, state.steps[None]]
        return jnp.concatenate(parts, dtype=jnp.float32)

    def observe(self, record):
        return {"state": record[:-1]}


def make_toy_loop(env=None, **settings):
    """Returns a loop with the `debug` preset, by default on `DelayedRewardEnv`."""
    config = Config(**{"preset": "debug", "obs": "state", "action_repeat": 1} | settings)
    env = env or DelayedRewardEnv(config.action_repeat)
    return TrainingLoop(config, env, make_mesh(config, CPU_BACKEND), CPU_BACKEND)


def run_chunk(loop, state, steps, ticks=10**6, updates=10**6):
    """Runs one chunk, and returns the next state and the completed work as Python integers."""
    state, completed = loop.run_chunk(state, WorkCounts(*np.int32([steps, ticks, updates])))
    return state, jax.tree.map(int, completed)
