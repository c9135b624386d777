"""A planar walker stands, walks or runs."""

from functools import partial

import jax
import jax.numpy as jnp

from mjx_catpol.envs.domains import load_spec
from mjx_catpol.envs.rewards import tolerance
from mjx_catpol.envs.starts import random_joints
from mjx_catpol.envs.task import Task, View

STAND_HEIGHT = 1.2  # m, of the torso
WALK_SPEED, RUN_SPEED = 1, 8  # m/s


def _compute_observation(view: View) -> list[jax.Array]:
    return [view.data.xmat[1:, 0, ::2], view.body("torso").pos[2], view.qvel]


def _compute_reward(target_speed: float, view: View) -> jax.Array:
    torso = view.body("torso")
    standing = tolerance(torso.pos[2], STAND_HEIGHT, jnp.inf, margin=STAND_HEIGHT / 2)
    posture = (3 * standing + (1 + torso.mat[2, 2]) / 2) / 4
    if not target_speed:
        return posture
    velocity = view.sensor("torso_subtreelinvel")[0]
    moving = tolerance(
        velocity, target_speed, jnp.inf, margin=target_speed / 2, falloff="linear", at_margin=0.5
    )
    return posture * (5 * moving + 1) / 6


def _make_task(target_speed: float) -> Task:
    return Task(
        model=load_spec("walker").compile(),
        reset=random_joints,
        observe=_compute_observation,
        reward=partial(_compute_reward, target_speed),
        substeps=10,
    )


TASKS = {
    "stand": partial(_make_task, target_speed=0),
    "walk": partial(_make_task, target_speed=WALK_SPEED),
    "run": partial(_make_task, target_speed=RUN_SPEED),
}
