"""The pytrees that pass between the physics and its callers. In a tile, each array ends in B."""

from typing import NamedTuple

import jax
from flax import struct


class Motion(struct.PyTreeNode):
    """The state of one simulation.

    Attributes:
      qpos: [nq], generalized positions.
      qvel: [V], generalized velocities.
      act: [na], actuator activations.
      qacc: [V], the last step's accelerations, which warm-start the solver (`qacc_warmstart`).
      edits: This episode's model parameters, packed by `EditLayout`.
    """

    qpos: jax.Array
    qvel: jax.Array
    act: jax.Array
    qacc: jax.Array
    edits: jax.Array


class Forces(NamedTuple):
    """The fields of `mjData` that depend on the forces of a forward pass."""

    qacc: jax.Array  # [V]
    act_dot: jax.Array  # [na]
    actuator_force: jax.Array  # [nu]
    qfrc_actuator: jax.Array  # [V]
    qfrc_smooth: jax.Array  # [V]


class ContactForces(NamedTuple):
    """The contact of each slot. An empty slot has no force."""

    force: jax.Array  # [S, 3], along `frame`
    pos: jax.Array  # [S, 3]
    frame: jax.Array  # [S, 3, 3]
    geoms: jax.Array | None  # [S, 2], or None while they are constants that `Physics` holds


class SensorInputs(NamedTuple):
    """The forward pass that force, touch and acceleration sensors measure."""

    qpos: jax.Array  # [nq]
    qvel: jax.Array  # [V]
    forces: Forces
    contacts: ContactForces


class Loads(NamedTuple):
    """The results of the last physics step that the next state does not determine.

    Attributes:
      forces: Those of the step's last forward pass. With RK4, `qacc` is the mean of its stages.
      sensor_inputs: Its first forward pass, or MuJoCo's `sensordata` [nsensordata]. None if no
        sensor depends on forces.
    """

    forces: Forces
    sensor_inputs: SensorInputs | jax.Array | None


class StepContext(NamedTuple):
    """What a task can read besides the state."""

    action: jax.Array  # [nu], in [-1, 1]
    ctrl: jax.Array  # [nu], the action mapped onto `ctrlrange`
    time: jax.Array  # [], seconds since the start of the episode
    loads: Loads | None  # None if the task reads none
