"""Push a point mass to the center of a square."""

import jax
import jax.numpy as jnp

from mjx_catpol.envs.domains import load_spec
from mjx_catpol.envs.rewards import small_control, tolerance
from mjx_catpol.envs.starts import random_joints
from mjx_catpol.envs.task import Task, View


def _compute_observation(view: View) -> list[jax.Array]:
    return [view.qpos, view.qvel]


def _compute_reward(view: View) -> jax.Array:
    radius = view.size("geom", "target")[0]
    distance = jnp.linalg.norm(view.geom("target").pos - view.geom("pointmass").pos)
    return tolerance(distance, 0, radius, margin=radius) * small_control(view.action)


def _make_task() -> Task:
    return Task(
        model=load_spec("point_mass").compile(),
        reset=random_joints,
        observe=_compute_observation,
        reward=_compute_reward,
    )


TASKS = {"easy": _make_task}
