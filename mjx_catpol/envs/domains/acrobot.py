"""Swing up a two-link pendulum that is actuated only at the elbow."""

from functools import partial

import jax
import jax.numpy as jnp

from mjx_catpol.envs.domains import load_spec
from mjx_catpol.envs.rewards import tolerance
from mjx_catpol.envs.starts import random_joints
from mjx_catpol.envs.task import Task, View


def _compute_observation(view: View) -> list[jax.Array]:
    link_xmat = view.data.xmat[1:]
    return [link_xmat[:, 0, 2], link_xmat[:, 2, 2], view.qvel]


def _compute_reward(margin: float | None, view: View) -> jax.Array:
    distance = jnp.linalg.norm(view.site("target").pos - view.site("tip").pos)
    return tolerance(distance, 0, view.size("site", "target")[0], margin)


def _make_task(margin: float | None) -> Task:
    return Task(
        model=load_spec("acrobot").compile(),
        reset=random_joints,
        observe=_compute_observation,
        reward=partial(_compute_reward, margin),
    )


TASKS = {
    "swingup": partial(_make_task, margin=1.0),
    "swingup_sparse": partial(_make_task, margin=None),
}
