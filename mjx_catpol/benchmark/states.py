"""Samples the benchmark's inputs: dm_control's mid-episode states, and random actions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mjx_catpol.benchmark.cases import Case
from mjx_catpol.eval.dm_control_env import DmControlEnv
from mjx_catpol.numerics.batching import stack_trees

_EPISODE_COUNT = 8
_WARMUP_STEP_COUNT = 100  # Initial states have fewer contacts than typical ones.
_SAMPLED_STEP_COUNT = 128


def sample_states[T](case: Case, read_state: Callable[[Any], T]) -> T:
    """Samples states from dm_control episodes under random actions, deterministically.

    Args:
      case: Gives the task and the batch size.
      read_state: Copies a pytree of arrays out of a dm_control `Physics`.

    Returns:
      The results of `read_state`, stacked along a leading axis of `case.batch_size`.
    """
    env = DmControlEnv(case.task, seed=0, obs="state", action_repeat=1)
    rng, states = np.random.default_rng(0), []
    for _ in range(_EPISODE_COUNT):
        env.reset()
        for step in range(_WARMUP_STEP_COUNT + _SAMPLED_STEP_COUNT):
            env.step(rng.uniform(-1, 1, env.action_size))
            if step >= _WARMUP_STEP_COUNT:
                states.append(read_state(env.physics))
    indices = rng.permutation(max(case.batch_size, len(states)))[: case.batch_size] % len(states)
    return stack_trees([states[index] for index in indices])


def sample_actions(batch_size: int, action_size: int) -> np.ndarray:
    """Returns float32 [batch_size, action_size], uniform in [-1, 1] and different on each call."""
    return np.random.default_rng().uniform(-1, 1, (batch_size, action_size)).astype(np.float32)
