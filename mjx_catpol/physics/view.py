"""What a task reads of a state: poses, velocities and sensors, by name."""

from typing import NamedTuple

import jax

from mjx_catpol.physics.data_fields import DataFields, DataStages
from mjx_catpol.physics.edits import get_object_id
from mjx_catpol.physics.smooth import SmoothDynamics
from mjx_catpol.physics.state import Motion, StepContext

__all__ = ["Pose", "View"]


class Pose(NamedTuple):
    """A frame in world coordinates."""

    pos: jax.Array  # [3]
    mat: jax.Array  # [3, 3], whose columns are the local axes


class View:
    """One environment at one time step. Only the values that are read are computed.

    A method that takes a name raises `UserError` if the model has no such object.

    Attributes:
      qpos: [nq], generalized positions.
      qvel: [V], generalized velocities.
      act: [na], actuator activations.
      action: [nu], the action that led to this state, in [-1, 1].
      model: MJX's model, with this episode's edits.
      data: The supported fields of `mjData`.
    """

    def __init__(self, dynamics: SmoothDynamics, motion: Motion, context: StepContext) -> None:
        self._stages = DataStages(dynamics, motion, context)
        self.data = DataFields(self._stages)
        self.qpos, self.qvel, self.act = self.data.qpos, self.data.qvel, self.data.act
        self.action = context.action
        self.model = dynamics.make_task_model(motion)
        self._mj_model = dynamics.model

    @property
    def has_read_loads(self) -> bool:
        """Whether any value that was read depends on the forces of the last step."""
        return self._stages.has_read_loads

    def get_id(self, kind: str, name: str) -> int:
        """Returns the id of the object `name`, where `kind` is "body", "geom", "joint", etc."""
        return get_object_id(self._mj_model, kind, name)

    def body(self, name: str) -> Pose:
        """Returns the pose of a body."""
        body_id = self.get_id("body", name)
        return Pose(self.data.xpos[body_id], self.data.xmat[body_id])

    def geom(self, name: str) -> Pose:
        """Returns the pose of a geom."""
        geom_id = self.get_id("geom", name)
        return Pose(self.data.geom_xpos[geom_id], self.data.geom_xmat[geom_id])

    def site(self, name: str) -> Pose:
        """Returns the pose of a site."""
        site_id = self.get_id("site", name)
        return Pose(self.data.site_xpos[site_id], self.data.site_xmat[site_id])

    def size(self, kind: str, name: str) -> jax.Array:
        """Returns MuJoCo's three size parameters of a "geom" or a "site"."""
        return getattr(self.model, f"{kind}_size")[self.get_id(kind, name)]

    def sensor(self, *names: str) -> jax.Array:
        """Returns the concatenated values of the sensors."""
        return self._stages.read_sensors([self.get_id("sensor", name) for name in names])
