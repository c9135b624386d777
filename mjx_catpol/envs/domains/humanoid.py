"""A humanoid stands, walks or runs."""

from functools import partial

import jax
import jax.numpy as jnp

from mjx_catpol.envs.domains import load_spec
from mjx_catpol.envs.rewards import small_control, tolerance
from mjx_catpol.envs.starts import random_joints_without_contact
from mjx_catpol.envs.task import Task, View

STAND_HEIGHT = 1.4  # m, of the head
WALK_SPEED, RUN_SPEED = 1, 10  # m/s
EXTREMITIES = ("left_hand", "left_foot", "right_hand", "right_foot")


def _compute_observation(view: View) -> list[jax.Array]:
    torso = view.body("torso")
    extremities = [(view.body(name).pos - torso.pos) @ torso.mat for name in EXTREMITIES]
    velocity = view.sensor("torso_subtreelinvel")
    return [
        view.qpos[7:],
        view.body("head").pos[2],
        *extremities,
        torso.mat[2],
        velocity,
        view.qvel,
    ]


def _compute_reward(target_speed: float, view: View) -> jax.Array:
    standing = tolerance(view.body("head").pos[2], STAND_HEIGHT, jnp.inf, margin=STAND_HEIGHT / 4)
    upright = tolerance(
        view.body("torso").mat[2, 2], 0.9, jnp.inf, margin=1.9, falloff="linear", at_margin=0
    )
    velocity = view.sensor("torso_subtreelinvel")[:2]
    if target_speed:
        moving = tolerance(
            jnp.linalg.norm(velocity),
            target_speed,
            jnp.inf,
            margin=target_speed,
            falloff="linear",
            at_margin=0,
        )
        velocity_factor = (5 * moving + 1) / 6
    else:
        velocity_factor = tolerance(velocity, margin=2).mean()
    return standing * upright * velocity_factor * small_control(view.action)


def _make_task(target_speed: float) -> Task:
    return Task(
        model=load_spec("humanoid").compile(),
        reset=random_joints_without_contact,
        observe=_compute_observation,
        reward=partial(_compute_reward, target_speed),
        substeps=5,
    )


TASKS = {
    "stand": partial(_make_task, target_speed=0),
    "walk": partial(_make_task, target_speed=WALK_SPEED),
    "run": partial(_make_task, target_speed=RUN_SPEED),
}
