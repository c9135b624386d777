"""Reference data: transitions and frames along dm_control's trajectories."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from mjx_catpol.envs.env import ControlEnv, EnvState
from mjx_catpol.eval.dm_control_env import DmControlEnv
from mjx_catpol.numerics.batching import stack_trees
from mjx_catpol.parity.sample_counts import SampleCounts

_BANG_BANG_PERIOD = 25  # control steps


@dataclasses.dataclass(frozen=True)
class Transitions:
    """N control steps of dm_control, in chronological order.

    Attributes:
      states: [N], before each step.
      actions: [N, action_size].
      next_observations: [N, state_size], after each step.
      rewards: [N].
      frames: uint8 [height, width, 3] frames of some of `states`, by index.
    """

    states: EnvState
    actions: np.ndarray
    next_observations: np.ndarray
    rewards: np.ndarray
    frames: dict[int, np.ndarray]


def record_transitions(
    env: ControlEnv,
    reference_env: DmControlEnv,
    counts: SampleCounts,
    rng: np.random.Generator,
    *,
    render: bool,
) -> Transitions:
    """Runs dm_control and returns a random subset of its transitions.

    Episodes alternate between uniform actions and bang-bang actions.

    Args:
      env: The port's environment, which defines the layout of the states.
      reference_env: dm_control's environment, with state observations and an action repeat of 1.
      counts: The numbers of episodes, steps, transitions and frames.
      rng: The source of the actions and of the subset.
      render: Whether to render frames, which requires OpenGL.
    """
    step_count = counts.trajectory_count * counts.trajectory_length
    step_indices = set(rng.choice(step_count, counts.batch_size, replace=False).tolist())
    frame_indices = set(rng.choice(counts.batch_size, counts.frame_count, replace=False).tolist())
    rows: list[tuple[Any, ...]] = []
    frames = {}
    for episode in range(counts.trajectory_count):
        reference_env.reset()
        policy = _generate_actions(rng, env.action_size, bang_bang=episode % 2 == 1)
        for step, action in enumerate(itertools.islice(policy, counts.trajectory_length)):
            if episode * counts.trajectory_length + step not in step_indices:
                reference_env.step(action)
                continue
            if render and len(rows) in frame_indices:
                frames[len(rows)] = reference_env.render_frame()
            motion = env.read_motion(reference_env.physics)
            observations, reward, _ = reference_env.step(action)
            # A step overwrites the state's observation without reading it. Zeros avoid compiling
            # `env.from_dm_control`.
            state = EnvState.from_motion(motion, np.zeros_like(observations["state"]), step)
            rows.append((state, action, observations["state"], reward))
    states, actions, next_observations, rewards = stack_trees(rows)
    return Transitions(
        states=states,
        actions=actions,
        next_observations=next_observations,
        rewards=rewards,
        frames=frames,
    )


def _generate_actions(
    rng: np.random.Generator, action_size: int, *, bang_bang: bool
) -> Iterator[np.ndarray]:
    """Yields independent uniform actions, or actions of -1 and 1 that are held for a period."""
    while True:
        if bang_bang:
            yield from itertools.repeat(rng.choice([-1.0, 1.0], action_size), _BANG_BANG_PERIOD)
        else:
            yield rng.uniform(-1, 1, action_size)
