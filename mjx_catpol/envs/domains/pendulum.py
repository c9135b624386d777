"""Swing up a pendulum with a torque-limited motor."""

import math

import jax
import jax.numpy as jnp

from mjx_catpol.envs.domains import load_spec
from mjx_catpol.envs.rewards import tolerance
from mjx_catpol.envs.starts import random_joints
from mjx_catpol.envs.task import Task, View

UPRIGHT_COSINE = math.cos(math.radians(8))


def _compute_observation(view: View) -> list[jax.Array]:
    pole_xmat = view.body("pole").mat
    return [pole_xmat[2, 2], pole_xmat[0, 2], view.qvel]


def _compute_reward(view: View) -> jax.Array:
    return tolerance(view.body("pole").mat[2, 2], UPRIGHT_COSINE, jnp.inf)


def _make_task() -> Task:
    return Task(
        model=load_spec("pendulum").compile(),
        reset=random_joints,
        observe=_compute_observation,
        reward=_compute_reward,
    )


TASKS = {"swingup": _make_task}
