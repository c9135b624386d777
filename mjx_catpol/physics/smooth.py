"""A forward pass of one environment, by MJX, up to the contacts and the solver."""

import copy
from typing import NamedTuple

import jax
import mujoco
import numpy as np

from mjx_catpol.backend.libraries import mjx
from mjx_catpol.compiler import fold_zeros
from mjx_catpol.errors import UserError
from mjx_catpol.physics import mjx_adapter
from mjx_catpol.physics.edits import EditLayout
from mjx_catpol.physics.polynomials import compute_nonlinear_passive_force
from mjx_catpol.physics.rows import make_constraint_rows
from mjx_catpol.physics.solver import ConstraintRows
from mjx_catpol.physics.state import Motion

# Positions and orientations: quaternions for "body", and matrices for "geom" and "site".
type Poses = dict[str, tuple[jax.Array, jax.Array]]

_KINEMATIC_STAGES = (mjx.kinematics, mjx.com_pos, mjx.tendon, mjx.com_vel)
# The rest of `mj_fwdPosition`, without collisions and constraints.
_POSITION_STAGES = (mjx.crb, mjx.tendon_armature, mjx.transmission)


class SmoothTerms(NamedTuple):
    """The fields of `mjData` that the rest of a step reads."""

    mass_matrix: jax.Array  # [V, V]
    qfrc_smooth: jax.Array  # [V], all forces but those of constraints
    rows: ConstraintRows
    geom_xpos: jax.Array  # [ngeom, 3]
    geom_xmat: jax.Array  # [ngeom, 3, 3]
    cdof: jax.Array  # [V, 6], each dof's motion axis: rotation, then translation
    cdof_origin: jax.Array  # [V, 3], the point that `cdof` is expressed at
    act_dot: jax.Array  # [na]
    actuator_length: jax.Array  # [nu]
    actuator_force: jax.Array  # [nu]
    qfrc_actuator: jax.Array  # [V]


class SmoothDynamics:
    """A model in MJX, without its contacts.

    Attributes:
      model: MuJoCo's model.
      mass_sparsity: [V, V], true for the entries of the mass matrix that MuJoCo stores.
    """

    def __init__(self, model: mujoco.MjModel, edit_layout: EditLayout) -> None:
        self.model = model
        is_stored = np.zeros((model.nv, model.nv), bool)
        is_stored[np.repeat(np.arange(model.nv), model.M_rownnz), model.M_colind] = True
        self.mass_sparsity = is_stored | is_stored.T
        self._edit_layout = edit_layout
        self._mjx_model = _put_model(model)
        self._default_data = mjx.make_data(self._mjx_model, jax.local_devices()[0], impl="jax")
        # Steps, views and frames share one trace of it, which is half of all tracing.
        self._run_kinematic_stages = jax.jit(fold_zeros()(self._apply_kinematic_stages))

    def make_default_motion(self) -> Motion:
        """Returns the state after `mj_resetData`."""
        data, edits = self._default_data, self._edit_layout.read_values(self.model)
        return Motion(qpos=data.qpos, qvel=data.qvel, act=data.act, qacc=data.qacc, edits=edits)

    def convert_to_mjx(self, motion: Motion) -> tuple[mjx.Model, mjx.Data]:
        """Returns the model with the edits of `motion`, and data that holds only its state."""
        data = self._default_data.replace(qpos=motion.qpos, qvel=motion.qvel, act=motion.act)
        return self._edit_layout.apply_to_model(self._mjx_model, motion.edits), data

    def make_task_model(self, motion: Motion) -> mjx.Model:
        """Returns the model with the edits of `motion`, and the settings that MJX is not given."""
        model, option = (
            self._edit_layout.apply_to_model(self._mjx_model, motion.edits),
            self.model.opt,
        )
        return model.tree_replace(
            {
                "geom_contype": self.model.geom_contype,
                "geom_conaffinity": self.model.geom_conaffinity,
                "opt.disableflags": option.disableflags,
                "opt.enableflags": option.enableflags,
                "opt.jacobian": option.jacobian,
            }
        )

    def compute_kinematics(self, motion: Motion) -> mjx.Data:
        """Returns data with the state, and the poses and velocities of all objects."""
        data = self._run_kinematic_stages(motion.qpos, motion.qvel, motion.edits)
        return data.replace(act=motion.act)

    def compute_velocity_terms(self, model: mjx.Model, data: mjx.Data) -> mjx.Data:
        """Returns `data` with the bias and passive forces (`mj_fwdVelocity`)."""
        data = mjx.fwd_velocity(model, data)
        nonlinear_force = compute_nonlinear_passive_force(
            self.model, data.qpos, data.qvel, data.ten_length, mjx_adapter.get_tendon_jacobian(data)
        )
        return data.replace(qfrc_passive=data.qfrc_passive + nonlinear_force)

    def compute_poses(self, qpos: jax.Array, edits: jax.Array) -> Poses:
        """Returns the world poses of bodies, geoms and sites (`mj_kinematics`)."""
        motion = self.make_default_motion().replace(qpos=qpos, edits=edits)
        data = self.compute_kinematics(motion)
        return {
            "body": (data.xpos, data.xquat),
            "geom": (data.geom_xpos, data.geom_xmat),
            "site": (data.site_xpos, data.site_xmat),
        }

    def compute_terms(
        self, motion: Motion, ctrl: jax.Array, actuation_scale: jax.Array
    ) -> SmoothTerms:
        """Returns the terms of the equations of motion.

        Args:
          motion: The state.
          ctrl: [nu], the controls.
          actuation_scale: 1, or 0 to disable the actuators. It is traced, so that both cases
            share one compiled program.
        """
        model, _ = self.convert_to_mjx(motion)
        data = self.compute_kinematics(motion).replace(ctrl=ctrl)
        for stage in _POSITION_STAGES:
            data = stage(model, data)
        data = mjx.fwd_actuation(model, self.compute_velocity_terms(model, data))
        ten_J = mjx_adapter.get_tendon_jacobian(data)
        return SmoothTerms(
            # Unlike MuJoCo, MJX lets a tendon's armature couple the branches of a tree.
            mass_matrix=mjx_adapter.get_mass_matrix(data) * self.mass_sparsity,
            qfrc_smooth=data.qfrc_passive - data.qfrc_bias + actuation_scale * data.qfrc_actuator,
            rows=make_constraint_rows(self.model, data.qpos, data.qvel, data.ten_length, ten_J),
            geom_xpos=data.geom_xpos,
            geom_xmat=data.geom_xmat,
            cdof=data.cdof,
            cdof_origin=data.subtree_com[model.body_rootid[model.dof_bodyid]],
            act_dot=actuation_scale * data.act_dot,
            actuator_length=data.actuator_length,
            actuator_force=actuation_scale * data.actuator_force,
            qfrc_actuator=actuation_scale * data.qfrc_actuator,
        )

    def _apply_kinematic_stages(
        self, qpos: jax.Array, qvel: jax.Array, edits: jax.Array
    ) -> mjx.Data:
        model, data = self.convert_to_mjx(
            self.make_default_motion().replace(qpos=qpos, qvel=qvel, edits=edits)
        )
        for stage in _KINEMATIC_STAGES:
            data = stage(model, data)
        return data


def _put_model(model: mujoco.MjModel) -> mjx.Model:
    """Returns `model` in MJX, without contacts and implicit damping, which this package has."""
    model = copy.copy(model)
    model.geom_contype[:] = model.geom_conaffinity[:] = 0
    model.opt.enableflags = 0
    model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_EULERDAMP
    model.opt.jacobian = mujoco.mjtJacobian.mjJAC_DENSE
    try:
        # MJX defaults to the first global device, which only one host can address.
        return mjx.put_model(model, jax.local_devices()[0], impl="jax")
    except NotImplementedError as error:
        raise UserError(f"MJX does not support this model: {error}") from error
