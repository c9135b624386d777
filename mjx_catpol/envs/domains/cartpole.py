"""Swing up and balance a pole on a cart."""

from functools import partial

import jax
import jax.numpy as jnp

from mjx_catpol.envs.domains import load_spec
from mjx_catpol.envs.rewards import small_control, tolerance
from mjx_catpol.envs.task import Motion, Physics, Task, View

CART_RANGE = 0.25  # m on either side of the center, for the sparse reward
UPRIGHT_COSINE = 0.995


def _sample_initial_state(swing_up: bool, physics: Physics, key: jax.Array) -> Motion:
    qpos_key, qvel_key = jax.random.split(key)
    if swing_up:
        qpos = jnp.array([0, jnp.pi]) + 0.01 * jax.random.normal(qpos_key, (2,))
    else:
        qpos = jnp.array([0.1, 0.034]) * jax.random.uniform(qpos_key, (2,), minval=-1)
    return physics.at_rest().replace(qpos=qpos, qvel=0.01 * jax.random.normal(qvel_key, (2,)))


def _compute_observation(view: View) -> list[jax.Array]:
    pole_xmat = view.body("pole_1").mat
    return [view.qpos[0], pole_xmat[2, 2], pole_xmat[0, 2], view.qvel]


def _compute_smooth_reward(view: View) -> jax.Array:
    upright = (1 + view.body("pole_1").mat[2, 2]) / 2
    centered = (1 + tolerance(view.qpos[0], margin=2)) / 2
    small_velocity = (1 + tolerance(view.qvel[1], margin=5)) / 2
    return upright * centered * small_velocity * small_control(view.action)


def _compute_sparse_reward(view: View) -> jax.Array:
    upright = tolerance(view.body("pole_1").mat[2, 2], UPRIGHT_COSINE, jnp.inf)
    return upright * tolerance(view.qpos[0], -CART_RANGE, CART_RANGE)


def _make_task(swing_up: bool, sparse: bool) -> Task:
    return Task(
        model=load_spec("cartpole").compile(),
        reset=partial(_sample_initial_state, swing_up),
        observe=_compute_observation,
        reward=_compute_sparse_reward if sparse else _compute_smooth_reward,
    )


TASKS = {
    "balance": partial(_make_task, swing_up=False, sparse=False),
    "balance_sparse": partial(_make_task, swing_up=False, sparse=True),
    "swingup": partial(_make_task, swing_up=True, sparse=False),
    "swingup_sparse": partial(_make_task, swing_up=True, sparse=True),
}
