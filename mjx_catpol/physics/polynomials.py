"""The quadratic and cubic terms of springs and dampers (`mj_springdamper`), which MJX omits."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from mjx_catpol.physics.rotations import compute_axis_angle

_DISABLE = mujoco.mjtDisableBit
_JOINT = mujoco.mjtJoint


def compute_nonlinear_passive_force(
    model: mujoco.MjModel, qpos: jax.Array, qvel: jax.Array, ten_length: jax.Array, ten_J: jax.Array
) -> jax.Array:
    """Returns the terms' part [V] of `qfrc_passive`, given the tendons' Jacobian [ntendon, V]."""
    qfrc = jnp.zeros(model.nv)
    if not model.opt.disableflags & _DISABLE.mjDSBL_SPRING:
        for joint in np.flatnonzero(model.jnt_stiffnesspoly.any(1)).tolist():
            force = _compute_joint_spring_force(model, joint, qpos)
            qfrc = qfrc.at[np.flatnonzero(model.dof_jntid == joint)].add(force)
        if model.tendon_stiffnesspoly.any():
            stretch = ten_length - jnp.clip(ten_length, *model.tendon_lengthspring.T)
            qfrc -= (stretch * _evaluate_gain(model.tendon_stiffnesspoly, stretch)) @ ten_J
    if not model.opt.disableflags & _DISABLE.mjDSBL_DAMPER:
        if model.dof_dampingpoly.any():
            qfrc -= qvel * _evaluate_gain(model.dof_dampingpoly, jnp.abs(qvel))
        if model.tendon_dampingpoly.any():
            velocity = ten_J @ qvel
            qfrc -= (velocity * _evaluate_gain(model.tendon_dampingpoly, jnp.abs(velocity))) @ ten_J
    return qfrc


def compute_damping_derivative(model: mujoco.MjModel, qvel: jax.Array) -> jax.Array:
    """Returns [V], minus the derivative of each dof's whole damper force by its velocity."""
    exponents = np.arange(model.dof_dampingpoly.shape[1]) + 2
    return model.dof_damping + _evaluate_gain(model.dof_dampingpoly * exponents, jnp.abs(qvel))


def _evaluate_gain(coefficients: np.ndarray, x: jax.Array) -> jax.Array:
    """Returns c₀ x + c₁ x² + ..., where the last axis of `coefficients` indexes c."""
    terms = (c * x ** (i + 1) for i, c in enumerate(coefficients.T))
    return sum(terms, jnp.zeros_like(x))


def _compute_joint_spring_force(model: mujoco.MjModel, joint: int, qpos: jax.Array) -> jax.Array:
    coefficients, joint_type = model.jnt_stiffnesspoly[joint], _JOINT(model.jnt_type[joint])
    qpos, reference = (x[model.jnt_qposadr[joint] :] for x in (qpos, model.qpos_spring))
    if joint_type in (_JOINT.mjJNT_HINGE, _JOINT.mjJNT_SLIDE):
        stretch = qpos[:1] - reference[:1]
        return -stretch * _evaluate_gain(coefficients, stretch)
    forces = []
    if joint_type == _JOINT.mjJNT_FREE:
        offset = qpos[:3] - reference[:3]
        forces.append(-offset * _evaluate_gain(coefficients, jnp.linalg.norm(offset)))
        qpos, reference = qpos[3:], reference[3:]
    axis, angle = compute_axis_angle(qpos[:4], np.asarray(reference[:4]))
    return jnp.concatenate([*forces, -axis * angle * _evaluate_gain(coefficients, angle)])
