"""The fields of `mjData` that a task can read, each computed when it is first read."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import mujoco

from mjx_catpol.backend.libraries import mjx
from mjx_catpol.compiler import fold_zeros
from mjx_catpol.errors import UserError
from mjx_catpol.physics import sensors
from mjx_catpol.physics.smooth import SmoothDynamics
from mjx_catpol.physics.state import Forces, Loads, Motion, SensorInputs, StepContext

_STAGE = mujoco.mjtStage
# The attribute of `DataStages` that holds each supported field.
_SOURCE_BY_FIELD = {
    field: source
    for source, fields in {
        "state": "time qpos qvel act ctrl",
        "kinematics": """xpos xquat xmat xipos ximat xanchor xaxis geom_xpos geom_xmat site_xpos
            site_xmat subtree_com cdof ten_length cvel cdof_dot""",
        "positions": "cam_xpos cam_xmat actuator_length",
        "velocities": "qfrc_bias qfrc_passive qfrc_gravcomp",
        "forces": " ".join(Forces._fields),
    }.items()
    for field in fields.split()
}
SUPPORTED_FIELDS = tuple(sorted([*_SOURCE_BY_FIELD, "sensordata"]))


class DataFields:
    """dm_control's `physics.data` after a step, with MJX's shapes.

    Fields that depend on positions and velocities are those of the new state. Those that depend on
    forces are those of the last physics step. Reading any unsupported field raises `UserError`.
    """

    def __init__(self, stages: "DataStages") -> None:
        self._stages = stages

    def __getattr__(self, name: str) -> jax.Array:
        if name == "sensordata":
            return self._stages.read_sensors()
        if name in _SOURCE_BY_FIELD:
            return getattr(getattr(self._stages, _SOURCE_BY_FIELD[name]), name)
        if name.startswith("_"):
            raise AttributeError(f"view.data has no attribute {name!r}")
        supported = ", ".join(SUPPORTED_FIELDS)
        raise UserError(f"view.data.{name} is not supported; the supported fields are {supported}")


class DataStages:
    """The stages of a forward pass. In each `mjx.Data`, the fields of later stages are zero.

    Attributes:
      state: The state, the controls and the time.
      kinematics: With the poses and velocities of bodies.
      has_read_loads: Whether any value that was read depends on `StepContext.loads`.
    """

    def __init__(self, dynamics: SmoothDynamics, motion: Motion, context: StepContext) -> None:
        self._dynamics, self._motion, self._context = dynamics, motion, context
        self._model, data = dynamics.convert_to_mjx(motion)
        self.state = data.replace(time=context.time, ctrl=context.ctrl)
        # Not deferred, because a task may first read a pose inside its own `jax.lax.cond`.
        self.kinematics = self._compute_kinematics(motion)
        self.has_read_loads = False

    def read_sensors(self, sensor_ids: Sequence[int] | None = None) -> jax.Array:
        """Returns the concatenated values of the sensors, by default of all."""
        model, values = self._dynamics.model, [jnp.zeros(0)]
        for sensor in range(model.nsensor) if sensor_ids is None else sensor_ids:
            match _STAGE(model.sensor_needstage[sensor]):
                case _STAGE.mjSTAGE_POS:
                    sensordata = self._position_sensordata
                case _STAGE.mjSTAGE_VEL:
                    sensordata = self._velocity_sensordata
                case _:
                    sensordata = self._acceleration_sensordata
            start = model.sensor_adr[sensor]
            values.append(sensordata[start : start + model.sensor_dim[sensor]])
        return jnp.concatenate(values)

    def _compute_kinematics(self, motion: Motion) -> mjx.Data:
        data = self._dynamics.compute_kinematics(motion)
        return data.replace(time=self.state.time, ctrl=self.state.ctrl)

    @property
    def _loads(self) -> Loads:
        self.has_read_loads = True
        assert self._context.loads is not None, "`Physics.inspect_view_function` found no such read"
        return self._context.loads

    @property
    def forces(self) -> Forces:
        """The forces of the last physics step."""
        return self._loads.forces

    @functools.cached_property
    @fold_zeros()
    def positions(self) -> mjx.Data:
        """`kinematics`, with cameras and transmissions."""
        return mjx.transmission(self._model, mjx.camlight(self._model, self.kinematics))

    @functools.cached_property
    @fold_zeros()
    def velocities(self) -> mjx.Data:
        """`positions`, with the bias and passive forces."""
        return self._dynamics.compute_velocity_terms(self._model, self.positions)

    @functools.cached_property
    @fold_zeros()
    def _position_sensordata(self) -> jax.Array:
        return sensors.compute_position_sensors(self._dynamics.model, self._model, self.positions)

    @functools.cached_property
    @fold_zeros()
    def _velocity_sensordata(self) -> jax.Array:
        return sensors.compute_velocity_sensors(self._model, self.velocities)

    @functools.cached_property
    @fold_zeros()
    def _acceleration_sensordata(self) -> jax.Array:
        inputs = self._loads.sensor_inputs
        if not isinstance(inputs, SensorInputs):
            return jnp.asarray(inputs)
        data = self._compute_kinematics(self._motion.replace(qpos=inputs.qpos, qvel=inputs.qvel))
        data = mjx.camlight(self._model, data.replace(**inputs.forces._asdict()))
        return sensors.compute_acceleration_sensors(
            self._dynamics.model, self._model, data, inputs.contacts
        )
