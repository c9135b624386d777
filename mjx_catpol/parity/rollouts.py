"""Compares open-loop float64 rollouts, by the number of steps before they diverge."""

import jax
import numpy as np

from mjx_catpol.envs.env import EnvState, load
from mjx_catpol.envs.task import Task
from mjx_catpol.eval.dm_control_env import DmControlEnv
from mjx_catpol.numerics.batching import stack_trees
from mjx_catpol.parity.limits import HORIZON_LIMITS
from mjx_catpol.parity.metrics import Metric, compute_observation_error

_DIVERGENCE_THRESHOLD = 1e-3  # on the observation error
_PERTURBATION_STD = 1e-10  # of the noise on dm_control's initial qpos and qvel


def compare_rollouts(
    name: str, task: Task, episode_count: int, rng: np.random.Generator
) -> list[Metric]:
    """Returns two horizons: the median number of control steps before a rollout diverges.

    "horizon" is that of the port against dm_control. "own_horizon" is that of dm_control against
    itself from a perturbed initial state, which measures how chaotic these episodes are. The port
    must reach the task's limit, or `own_horizon` if that is shorter; `own_horizon` must reach half
    of the task's limit.

    Args:
      name: A name in `TASKS`.
      task: The port of that task.
      episode_count: The number of episodes.
      rng: The source of the initial states, actions and perturbations.
    """
    seed = int(rng.integers(2**31))
    reference_env, perturbed_env = (
        DmControlEnv(name, seed, obs="state", action_repeat=1) for _ in range(2)
    )
    actions = rng.uniform(-1, 1, (episode_count, task.episode_length, reference_env.action_size))
    with jax.enable_x64():
        env = load(task, obs="state", action_repeat=1)
        initial_states, expected, perturbed, actual = [], [], [], []
        for episode_actions in actions:
            observation = reference_env.reset()["state"]
            motion = env.read_motion(reference_env.physics)
            initial_states.append(EnvState.from_motion(motion, observation, np.int32(0)))
            expected.append(_run_episode(reference_env, episode_actions))
            _reset_perturbed(perturbed_env, rng)
            perturbed.append(_run_episode(perturbed_env, episode_actions))

        advance_states = jax.jit(jax.vmap(env.advance_state))
        states = stack_trees(initial_states)
        for step_actions in actions.swapaxes(0, 1):
            states, _ = advance_states(states, step_actions)
            actual.append(np.asarray(states.observation))
    horizon = _compute_horizon(np.stack(actual, axis=1), np.stack(expected))
    own_horizon = _compute_horizon(np.stack(perturbed), np.stack(expected))
    limit = HORIZON_LIMITS[name]
    return [
        Metric("horizon", horizon, min(limit, own_horizon), higher_is_better=True),
        Metric("own_horizon", own_horizon, limit / 2, higher_is_better=True),
    ]


def _reset_perturbed(reference_env: DmControlEnv, rng: np.random.Generator) -> None:
    reference_env.reset()
    for values in (reference_env.physics.data.qpos, reference_env.physics.data.qvel):
        values += rng.normal(0, _PERTURBATION_STD, values.shape)
    reference_env.physics.forward()


def _run_episode(reference_env: DmControlEnv, actions: np.ndarray) -> np.ndarray:
    """Returns the observations [T, state_size] after `actions` [T, action_size]."""
    return np.array([obs["state"] for obs, _, _ in map(reference_env.step, actions)])


def _compute_horizon(actual: np.ndarray, expected: np.ndarray) -> float:
    """Returns the median horizon of observations [episode_count, T, state_size]."""
    is_close = compute_observation_error(actual, expected) <= _DIVERGENCE_THRESHOLD
    return float(np.median(np.logical_and.accumulate(is_close, axis=1).sum(1)))
