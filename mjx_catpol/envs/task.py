"""The definition of a task, for the Control Suite and for task files."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import mujoco
from jax.typing import ArrayLike

from mjx_catpol.physics.engine import Motion, Physics
from mjx_catpol.physics.view import View

__all__ = ["Motion", "Physics", "Task", "View"]


@dataclasses.dataclass(frozen=True)
class Task:
    """A MuJoCo model and three JAX functions of one environment.

    Attributes:
      model: The model, including every modification that is the same in all episodes.
      reset: Samples the initial `Motion` of an episode from a PRNG key.
      observe: Returns the parts of the state observation, which are flattened and concatenated.
      reward: Returns the scalar reward, in [0, 1], of the state after a control step.
      substeps: Physics steps per control step.
      edited: The (field, element name) rows of the model that `reset` sets with `Physics.edit`.
      camera: The index or name of the default camera.
      episode_length: Control steps per episode.
    """

    model: mujoco.MjModel
    reset: Callable[[Physics, jax.Array], Motion]
    observe: Callable[[View], Sequence[ArrayLike]]
    reward: Callable[[View], ArrayLike]
    substeps: int = 1
    edited: Sequence[tuple[str, str]] = ()
    camera: int | str = 0
    episode_length: int = 1000

    @property
    def control_timestep(self) -> float:
        """The duration of a control step, in seconds."""
        return float(self.model.opt.timestep * self.substeps)
