"""Equalities, friction loss and limits (`mj_makeConstraint`), for one environment."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from mjx_catpol.physics.impedance import make_softness
from mjx_catpol.physics.rotations import compute_axis_angle
from mjx_catpol.physics.solver import ConstraintRows

_DISABLE = mujoco.mjtDisableBit
_JOINT = mujoco.mjtJoint


class _Coordinate(NamedTuple):
    """A scalar function of `qpos`: the position of a hinge or slide, or a tendon's length."""

    value: jax.Array
    default_value: float  # at `qpos0`
    jacobian: jax.Array | np.ndarray  # [V]
    invweight: float
    is_single_dof: bool


class _Row(NamedTuple):
    jacobian: jax.Array | np.ndarray  # [V]
    distance: jax.Array | float  # `efc_pos - efc_margin`
    invweight: float
    is_single_dof: bool
    solref: np.ndarray
    solimp: np.ndarray
    force_range: tuple[float, float]  # A row whose lower bound is 0 is a limit.


def make_constraint_rows(
    model: mujoco.MjModel, qpos: jax.Array, qvel: jax.Array, ten_length: jax.Array, ten_J: jax.Array
) -> ConstraintRows:
    """Returns every constraint but contacts, given the tendons' Jacobian [ntendon, V]."""
    builder = _RowBuilder(model, qpos, ten_length, ten_J)
    rows = [
        row
        for flag, generate_rows in (
            (_DISABLE.mjDSBL_EQUALITY, builder.generate_equalities),
            (_DISABLE.mjDSBL_FRICTIONLOSS, builder.generate_friction_losses),
            (_DISABLE.mjDSBL_LIMIT, builder.generate_limits),
        )
        if not model.opt.disableflags & (flag | _DISABLE.mjDSBL_CONSTRAINT)
        for row in generate_rows()
    ]
    if not rows:
        empty = jnp.zeros(0)
        return ConstraintRows(jnp.zeros((0, model.nv)), empty, empty, empty, empty, ())

    jacobians, distances, *constants = zip(*rows, strict=True)
    efc_J, distance = jnp.stack(jacobians), jnp.stack(distances)
    invweight, is_single_dof, solref, solimp, force_range = map(np.array, constants)
    min_force, max_force = force_range.T
    softness = make_softness(model.opt, solref, solimp)
    impedance = softness.compute_impedance(distance)
    efc_R = jnp.maximum(invweight * (1 - impedance) / impedance, mujoco.mjMINVAL)
    return ConstraintRows(
        efc_J=efc_J,
        efc_aref=-softness.damping * (efc_J @ qvel) - softness.stiffness * impedance * distance,
        efc_D=jnp.where((min_force < 0) | (distance < 0), 1 / efc_R, 0),
        min_force=jnp.asarray(min_force),
        max_force=jnp.asarray(max_force),
        multi_dof_rows=tuple(np.flatnonzero(~is_single_dof).tolist()),
    )


class _RowBuilder:
    def __init__(
        self, model: mujoco.MjModel, qpos: jax.Array, ten_length: jax.Array, ten_J: jax.Array
    ) -> None:
        self._model, self._qpos, self._ten_length, self._ten_J = model, qpos, ten_length, ten_J
        self._dof_jacobians = np.eye(model.nv)

    def generate_equalities(self) -> Iterator[_Row]:
        """Yields a row for each constraint y - y₀ = polynomial(x - x₀)."""
        model = self._model
        for equality in np.flatnonzero(model.eq_active0):
            is_joint = model.eq_type[equality] == int(mujoco.mjtEq.mjEQ_JOINT)
            get_coordinate = self._get_joint if is_joint else self._get_tendon
            y, coefficients = get_coordinate(model.eq_obj1id[equality]), model.eq_data[equality, :5]
            jacobian, invweight = y.jacobian, y.invweight
            distance = y.value - y.default_value - coefficients[0]
            if model.eq_obj2id[equality] >= 0:
                x = get_coordinate(model.eq_obj2id[equality])
                offset, invweight = x.value - x.default_value, invweight + x.invweight
                power: jax.Array | float = 1.0
                for degree, coefficient in enumerate(coefficients[1:], 1):
                    jacobian = jacobian - degree * coefficient * power * x.jacobian
                    power = power * offset
                    distance = distance - coefficient * power
            solref, solimp = model.eq_solref[equality], model.eq_solimp[equality]
            yield _Row(jacobian, distance, invweight, False, solref, solimp, (-np.inf, np.inf))

    def generate_friction_losses(self) -> Iterator[_Row]:
        """Yields a row for each dof and tendon with dry friction."""
        model = self._model
        for dof in np.flatnonzero(model.dof_frictionloss):
            loss, invweight = model.dof_frictionloss[dof], model.dof_invweight0[dof]
            solref, solimp = model.dof_solref[dof], model.dof_solimp[dof]
            yield _Row(
                self._dof_jacobians[dof], 0.0, invweight, True, solref, solimp, (-loss, loss)
            )
        for tendon in np.flatnonzero(model.tendon_frictionloss):
            loss, invweight = model.tendon_frictionloss[tendon], model.tendon_invweight0[tendon]
            solref, solimp = model.tendon_solref_fri[tendon], model.tendon_solimp_fri[tendon]
            yield _Row(self._ten_J[tendon], 0.0, invweight, False, solref, solimp, (-loss, loss))

    def generate_limits(self) -> Iterator[_Row]:
        """Yields the rows of each limited joint and tendon."""
        model = self._model
        for joint in np.flatnonzero(model.jnt_limited).tolist():
            bounds = model.jnt_range[joint]
            if model.jnt_type[joint] == int(_JOINT.mjJNT_BALL):
                coordinate, bounds = self._get_ball_angle(joint), np.array([-np.inf, bounds.max()])
            else:
                coordinate = self._get_joint(joint)
            solref, solimp = model.jnt_solref[joint], model.jnt_solimp[joint]
            yield from _generate_limit(coordinate, bounds, model.jnt_margin[joint], solref, solimp)
        for tendon in np.flatnonzero(model.tendon_limited).tolist():
            bounds, margin = model.tendon_range[tendon], model.tendon_margin[tendon]
            solref, solimp = model.tendon_solref_lim[tendon], model.tendon_solimp_lim[tendon]
            yield from _generate_limit(self._get_tendon(tendon), bounds, margin, solref, solimp)

    def _get_joint(self, joint: int) -> _Coordinate:
        address, dof = self._model.jnt_qposadr[joint], self._model.jnt_dofadr[joint]
        return _Coordinate(
            value=self._qpos[address],
            default_value=self._model.qpos0[address],
            jacobian=self._dof_jacobians[dof],
            invweight=self._model.dof_invweight0[dof],
            is_single_dof=True,
        )

    def _get_ball_angle(self, joint: int) -> _Coordinate:
        address, dof = self._model.jnt_qposadr[joint], self._model.jnt_dofadr[joint]
        axis, angle = compute_axis_angle(self._qpos[address : address + 4])
        return _Coordinate(
            value=angle,
            default_value=0.0,
            jacobian=axis @ self._dof_jacobians[dof : dof + 3],
            invweight=self._model.dof_invweight0[dof],
            is_single_dof=False,
        )

    def _get_tendon(self, tendon: int) -> _Coordinate:
        return _Coordinate(
            value=self._ten_length[tendon],
            default_value=self._model.tendon_length0[tendon],
            jacobian=self._ten_J[tendon],
            invweight=self._model.tendon_invweight0[tendon],
            is_single_dof=False,
        )


def _generate_limit(
    coordinate: _Coordinate,
    bounds: np.ndarray,
    margin: float,
    solref: np.ndarray,
    solimp: np.ndarray,
) -> Iterator[_Row]:
    """Yields one row for the nearer bound, or one for each if both can be within `margin`."""
    (lower, upper), value = bounds, coordinate.value
    can_reach_both = upper - lower < 2 * margin
    for is_lower in (True, False) if can_reach_both else (value < (lower + upper) / 2,):
        yield _Row(
            jacobian=jnp.where(is_lower, 1.0, -1.0) * coordinate.jacobian,
            distance=jnp.where(is_lower, value - lower, upper - value) - margin,
            invweight=coordinate.invweight,
            is_single_dof=coordinate.is_single_dof,
            solref=solref,
            solimp=solimp,
            force_range=(0, np.inf),
        )
