"""An example task file: push a puck onto a goal whose position is sampled for each episode.

python envs/main.py envs/push_puck.py
python train/main.py --env envs/push_puck.py
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import mujoco

from mjx_catpol.envs.rewards import tolerance
from mjx_catpol.envs.starts import random_joints_without_contact
from mjx_catpol.envs.task import Motion, Physics, Task, View

GOAL = ("site_pos", "goal")
GOAL_RANGE = 0.15  # m in either direction


def sample_initial_state(physics: Physics, key: jax.Array) -> Motion:
    """Samples the positions of the hand, the puck and the goal."""
    joints_key, goal_key = jax.random.split(key)
    x, y = jax.random.uniform(goal_key, (2,), minval=-GOAL_RANGE, maxval=GOAL_RANGE)
    return physics.edit(random_joints_without_contact(physics, joints_key), *GOAL, [x, y, 0])


def compute_observation(view: View) -> list[jax.Array]:
    """Returns the parts of the state observation."""
    return [view.qpos, view.qvel, view.site("goal").pos[:2]]


def compute_reward(view: View) -> jax.Array:
    """Returns up to 0.2 for reaching the puck, plus up to 0.8 for moving it onto the goal."""
    puck = view.body("puck").pos[:2]
    hand_distance = jnp.linalg.norm(view.body("hand").pos[:2] - puck)
    goal_distance = jnp.linalg.norm(view.site("goal").pos[:2] - puck)
    near_puck = tolerance(hand_distance, 0, 0.1, margin=0.4)
    on_goal = tolerance(goal_distance, 0, view.size("site", "goal")[0], margin=0.2)
    return (near_puck + 4 * on_goal) / 5


def task() -> Task:
    """Builds the task. Every task file defines this function."""
    model = mujoco.MjModel.from_xml_path(str(Path(__file__).with_suffix(".xml")))
    return Task(
        model=model,
        reset=sample_initial_state,
        observe=compute_observation,
        reward=compute_reward,
        substeps=4,
        edited=[GOAL],
        episode_length=500,
    )
