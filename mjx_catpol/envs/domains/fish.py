"""A fish rights itself, or swims to a target."""

import jax
import jax.numpy as jnp

from mjx_catpol.envs.domains import load_spec
from mjx_catpol.envs.rewards import tolerance
from mjx_catpol.envs.starts import random_orientation
from mjx_catpol.envs.task import Motion, Physics, Task, View

SUBSTEPS = 10
JOINT_RANGE = 0.2  # rad in either direction, in the initial state
TARGET = ("geom_pos", "target")
TARGET_LOW, TARGET_HIGH = (-0.4, -0.4, 0.1), (0.4, 0.4, 0.3)  # m


def _sample_upright_state(physics: Physics, key: jax.Array) -> Motion:
    orientation_key, joints_key = jax.random.split(key)
    motion = physics.at_rest()
    joints = JOINT_RANGE * jax.random.uniform(joints_key, motion.qpos[7:].shape, minval=-1)
    qpos = jnp.concatenate([motion.qpos[:3], random_orientation(orientation_key), joints])
    return motion.replace(qpos=qpos)


def _sample_swim_state(physics: Physics, key: jax.Array) -> Motion:
    pose_key, target_key = jax.random.split(key)
    low, high = jnp.array(TARGET_LOW), jnp.array(TARGET_HIGH)
    target = jax.random.uniform(target_key, (3,), minval=low, maxval=high)
    return physics.edit(_sample_upright_state(physics, pose_key), *TARGET, target)


def _get_upright_cosine(view: View) -> jax.Array:
    return view.body("torso").mat[2, 2]


def _get_target_offset(view: View) -> jax.Array:
    """Returns the target's position in the mouth's frame."""
    mouth = view.geom("mouth")
    return (view.geom("target").pos - mouth.pos) @ mouth.mat


def _compute_upright_observation(view: View) -> list[jax.Array]:
    return [view.qpos[7:], _get_upright_cosine(view), view.qvel]


def _compute_swim_observation(view: View) -> list[jax.Array]:
    return [view.qpos[7:], _get_upright_cosine(view), _get_target_offset(view), view.qvel]


def _compute_upright_reward(view: View) -> jax.Array:
    return tolerance(_get_upright_cosine(view), 1, 1, margin=1)


def _compute_swim_reward(view: View) -> jax.Array:
    radius_sum = view.size("geom", "mouth")[0] + view.size("geom", "target")[0]
    in_target = tolerance(
        jnp.linalg.norm(_get_target_offset(view)), 0, radius_sum, margin=2 * radius_sum
    )
    return (7 * in_target + (_get_upright_cosine(view) + 1) / 2) / 8


def _make_upright_task() -> Task:
    model = load_spec("fish").compile()
    model.geom("target").rgba[3] = 0
    return Task(
        model=model,
        reset=_sample_upright_state,
        observe=_compute_upright_observation,
        reward=_compute_upright_reward,
        substeps=SUBSTEPS,
    )


def _make_swim_task() -> Task:
    return Task(
        model=load_spec("fish").compile(),
        reset=_sample_swim_state,
        observe=_compute_swim_observation,
        reward=_compute_swim_reward,
        substeps=SUBSTEPS,
        edited=[TARGET],
    )


TASKS = {"upright": _make_upright_task, "swim": _make_swim_task}
