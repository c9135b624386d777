"""A planar cheetah runs forward."""

import warnings

import jax
import jax.numpy as jnp

from mjx_catpol.envs.domains import load_spec
from mjx_catpol.envs.rewards import tolerance
from mjx_catpol.envs.starts import random_joints
from mjx_catpol.envs.task import Motion, Physics, Task, View

RUN_SPEED = 10  # m/s
SETTLING_STEPS = 200


def _sample_initial_state(physics: Physics, key: jax.Array) -> Motion:
    """Samples the leg joints under a level torso, then simulates `SETTLING_STEPS` steps."""
    option = physics.model.opt
    motion = random_joints(physics, key)
    # dm_control's first step uses the contact-free forces of `qpos0`, so it is a free fall.
    fall_velocity = option.gravity[2] * option.timestep
    qpos = motion.qpos.at[:3].set(jnp.array([0, fall_velocity * option.timestep, 0]))
    motion = motion.replace(qpos=qpos, qvel=motion.qvel.at[1].set(fall_velocity))
    return physics.step(motion, jnp.zeros(physics.model.nu), SETTLING_STEPS - 1)


def _compute_observation(view: View) -> list[jax.Array]:
    return [view.qpos[1:], view.qvel]


def _compute_reward(view: View) -> jax.Array:
    speed = view.sensor("torso_subtreelinvel")[0]
    return tolerance(speed, RUN_SPEED, jnp.inf, margin=RUN_SPEED, falloff="linear", at_margin=0)


def _make_task() -> Task:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*settotalmass")  # dm_control's MJCF sets it.
        model = load_spec("cheetah").compile()
    return Task(
        model=model,
        reset=_sample_initial_state,
        observe=_compute_observation,
        reward=_compute_reward,
    )


TASKS = {"run": _make_task}
