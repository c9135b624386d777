"""A planar one-legged hopper stands or hops."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from mjx_catpol.envs.domains import load_spec
from mjx_catpol.envs.rewards import small_control, tolerance
from mjx_catpol.envs.starts import random_joints
from mjx_catpol.envs.task import Task, View

STAND_HEIGHT = 0.6  # m from the foot's center of mass to the torso's
HOP_SPEED = 2  # m/s


def _compute_observation(view: View) -> list[jax.Array]:
    return [view.qpos[1:], view.qvel, jnp.log1p(view.sensor("touch_toe", "touch_heel"))]


def _compute_standing_factor(view: View) -> jax.Array:
    torso_z, foot_z = (view.data.xipos[view.get_id("body", name), 2] for name in ("torso", "foot"))
    return tolerance(torso_z - foot_z, STAND_HEIGHT, 2)


def _compute_stand_reward(view: View) -> jax.Array:
    return _compute_standing_factor(view) * small_control(view.action)


def _compute_hop_reward(view: View) -> jax.Array:
    speed = view.sensor("torso_subtreelinvel")[0]
    standing = _compute_standing_factor(view)
    hopping = tolerance(
        speed, HOP_SPEED, jnp.inf, margin=HOP_SPEED / 2, falloff="linear", at_margin=0.5
    )
    return standing * hopping


def _make_task(reward: Callable[[View], jax.Array]) -> Task:
    return Task(
        model=load_spec("hopper").compile(),
        reset=random_joints,
        observe=_compute_observation,
        reward=reward,
        substeps=4,
    )


TASKS = {
    "stand": partial(_make_task, _compute_stand_reward),
    "hop": partial(_make_task, _compute_hop_reward),
}
