"""Catch a ball in the cup that it hangs from."""

import jax
import jax.numpy as jnp

from mjx_catpol.envs.domains import load_spec
from mjx_catpol.envs.starts import without_contact
from mjx_catpol.envs.task import Motion, Physics, Task, View

BALL_LOW, BALL_HIGH = (-0.2, 0.2), (0.2, 0.5)  # m in x and z, from the ball's default position


def _sample_initial_state(physics: Physics, key: jax.Array) -> Motion:
    def sample_ball_position(motion: Motion, key: jax.Array) -> Motion:
        low, high = jnp.array(BALL_LOW), jnp.array(BALL_HIGH)
        position = jax.random.uniform(key, (2,), minval=low, maxval=high)
        return motion.replace(qpos=motion.qpos.at[2:].set(position))

    return without_contact(physics, key, sample_ball_position)


def _compute_observation(view: View) -> list[jax.Array]:
    return [view.qpos, view.qvel]


def _compute_reward(view: View) -> jax.Array:
    offset = jnp.abs(view.site("target").pos - view.body("ball").pos)
    clearance = view.size("site", "target") - view.size("geom", "ball")[0]
    return jnp.all((offset < clearance)[::2])


def _make_task() -> Task:
    return Task(
        model=load_spec("ball_in_cup").compile(),
        reset=_sample_initial_state,
        observe=_compute_observation,
        reward=_compute_reward,
        substeps=10,
    )


TASKS = {"catch": _make_task}
