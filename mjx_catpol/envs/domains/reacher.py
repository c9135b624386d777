"""A two-link arm reaches for a target."""

from functools import partial

import jax
import jax.numpy as jnp

from mjx_catpol.envs.domains import load_spec
from mjx_catpol.envs.rewards import tolerance
from mjx_catpol.envs.starts import random_joints
from mjx_catpol.envs.task import Motion, Physics, Task, View

TARGET = ("geom_pos", "target")
MIN_TARGET_DISTANCE, MAX_TARGET_DISTANCE = 0.05, 0.2  # m from the shoulder


def _sample_initial_state(physics: Physics, key: jax.Array) -> Motion:
    joints_key, angle_key, radius_key = jax.random.split(key, 3)
    angle = jax.random.uniform(angle_key, maxval=2 * jnp.pi)
    radius = jax.random.uniform(radius_key, minval=MIN_TARGET_DISTANCE, maxval=MAX_TARGET_DISTANCE)
    target = [radius * jnp.sin(angle), radius * jnp.cos(angle), physics.model.geom("target").pos[2]]
    return physics.edit(random_joints(physics, joints_key), *TARGET, target)


def _get_target_offset(view: View) -> jax.Array:
    return (view.geom("target").pos - view.geom("finger").pos)[:2]


def _compute_observation(view: View) -> list[jax.Array]:
    return [view.qpos, _get_target_offset(view), view.qvel]


def _compute_reward(view: View) -> jax.Array:
    radius_sum = view.size("geom", "target")[0] + view.size("geom", "finger")[0]
    return tolerance(jnp.linalg.norm(_get_target_offset(view)), 0, radius_sum)


def _make_task(target_radius: float) -> Task:
    model = load_spec("reacher").compile()
    model.geom("target").size[0] = target_radius
    return Task(
        model=model,
        reset=_sample_initial_state,
        observe=_compute_observation,
        reward=_compute_reward,
        edited=[TARGET],
    )


TASKS = {
    "easy": partial(_make_task, target_radius=0.05),
    "hard": partial(_make_task, target_radius=0.015),
}
