"""Samplers of initial states that several tasks share."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from mjx_catpol.envs.task import Motion, Physics

__all__ = [
    "random_joints",
    "random_joints_without_contact",
    "random_orientation",
    "without_contact",
]

_MAX_ATTEMPTS = 1000


class _RejectionCarry(NamedTuple):
    motion: Motion
    has_contact: jax.Array
    attempt_count: int | jax.Array


def random_joints(physics: Physics, key: jax.Array) -> Motion:
    """Samples joint positions as dm_control's `randomize_limited_and_rotational_joints` does.

    Limited hinges and slides are uniform in their range, and unlimited hinges in [-pi, pi]. A free
    joint keeps its position and gets a quaternion from the positive orthant, which is not uniform
    over rotations. A ball joint is uniform over rotations or, if it is limited, in axis and angle.
    Unlimited slides keep `qpos0`, and velocities are 0.
    """
    model = physics.model
    low, high = model.qpos0.copy(), model.qpos0.copy()
    quaternion_slices = []
    for joint_id, address in enumerate(model.jnt_qposadr):
        joint_type = mujoco.mjtJoint(model.jnt_type[joint_id])
        if joint_type == mujoco.mjtJoint.mjJNT_FREE:
            quaternion = slice(address + 3, address + 7)
            low[quaternion], high[quaternion] = 0, 1
            quaternion_slices.append(quaternion)
        elif joint_type != mujoco.mjtJoint.mjJNT_BALL and model.jnt_limited[joint_id]:
            low[address], high[address] = model.jnt_range[joint_id]
        elif joint_type == mujoco.mjtJoint.mjJNT_HINGE:
            low[address], high[address] = -np.pi, np.pi
    qpos = jax.random.uniform(key, low.shape, minval=low, maxval=high)
    for quaternion in quaternion_slices:
        qpos = qpos.at[quaternion].divide(jnp.linalg.norm(qpos[quaternion]))
    for joint_id in np.flatnonzero(model.jnt_type == int(mujoco.mjtJoint.mjJNT_BALL)).tolist():
        joint_key, address = jax.random.fold_in(key, joint_id), model.jnt_qposadr[joint_id]
        qpos = qpos.at[address : address + 4].set(
            _sample_limited_rotation(joint_key, max_angle=model.jnt_range[joint_id, 1])
            if model.jnt_limited[joint_id]
            else random_orientation(joint_key)
        )
    return physics.at_rest().replace(qpos=qpos)


def _sample_limited_rotation(key: jax.Array, max_angle: float) -> jax.Array:
    axis_key, angle_key = jax.random.split(key)
    axis = jax.random.normal(axis_key, (3,))
    half_angle = jax.random.uniform(angle_key, (1,), maxval=max_angle / 2)
    return jnp.concatenate(
        [jnp.cos(half_angle), jnp.sin(half_angle) * axis / jnp.linalg.norm(axis)]
    )


def random_orientation(key: jax.Array) -> jax.Array:
    """Samples a unit quaternion [4], uniformly over rotations."""
    quaternion = jax.random.normal(key, (4,))
    return quaternion / jnp.linalg.norm(quaternion)


def without_contact(
    physics: Physics, key: jax.Array, draw: Callable[[Motion, jax.Array], Motion]
) -> Motion:
    """Samples a state without contacts, by rejection.

    Args:
      physics: The task's physics.
      key: A PRNG key.
      draw: Samples a candidate from the previous candidate (at first `physics.at_rest()`) and a
        PRNG key.

    Returns:
      The first candidate without contacts. After 1,000 rejections its `qpos` is NaN, which
      training counts as a fault.
    """

    def should_retry(carry: _RejectionCarry) -> jax.Array:
        return carry.has_contact & (carry.attempt_count < _MAX_ATTEMPTS)

    def sample_candidate(key: jax.Array, carry: _RejectionCarry) -> _RejectionCarry:
        motion = draw(carry.motion, jax.random.fold_in(key, carry.attempt_count))
        return _RejectionCarry(motion, physics.has_contact(motion), carry.attempt_count + 1)

    def sample_until_accepted(key: jax.Array) -> Motion:
        carry = _RejectionCarry(physics.at_rest(), has_contact=jnp.array(True), attempt_count=0)
        carry = jax.lax.while_loop(should_retry, functools.partial(sample_candidate, key), carry)
        return carry.motion.replace(qpos=jnp.where(carry.has_contact, jnp.nan, carry.motion.qpos))

    return physics.fuse_calls(sample_until_accepted, name="reset")(key)


def random_joints_without_contact(physics: Physics, key: jax.Array) -> Motion:
    """Repeats `random_joints` until the state has no contacts."""
    return without_contact(physics, key, lambda _, key: random_joints(physics, key))
