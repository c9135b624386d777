"""The interface that `envs.episodes` and the training loop require of an environment."""

from typing import Protocol

import jax

__all__ = ["Environment", "SimulationState"]


class SimulationState(Protocol):
    """A pytree that holds the complete state of one environment."""

    @property
    def steps(self) -> jax.Array:
        """[] int32, control steps since the start of the episode."""


class Environment[StateT: SimulationState](Protocol):
    """An episodic environment as pure functions of one unbatched state; batch with `vmap`.

    An observation is computed in two stages, so that replay can store a few floats for each
    frame: `record` extracts them from the state, and `observe` renders them.
    """

    @property
    def action_size(self) -> int:
        """Length of an action, whose components are in [-1, 1]."""

    @property
    def state_size(self) -> int:
        """Length of the `"state"` observation."""

    @property
    def record_size(self) -> int:
        """Length of the result of `record`."""

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """(height, width, 3) of the `"pixels"` observation."""

    @property
    def obs_keys(self) -> tuple[str, ...]:
        """Keys of the result of `observe`: `"pixels"`, `"state"` or both."""

    @property
    def action_repeat(self) -> int:
        """Control steps per agent step."""

    @property
    def episode_length(self) -> int:
        """Control steps per episode."""

    @property
    def agent_steps(self) -> int:
        """Agent steps per episode: `episode_length / action_repeat`, rounded up."""

    def init_state(self, key: jax.Array, /) -> StateT:
        """Samples the initial state of an episode."""

    def advance_state(self, state: StateT, action: jax.Array, /) -> tuple[StateT, jax.Array]:
        """Applies `action` [action_size] for one agent step, stopping at the time limit.

        Returns:
          The next state, and the sum [] of the rewards of its control steps.
        """

    def record(self, state: StateT, /) -> jax.Array:
        """Returns the [record_size] floats that determine the observations of `state`."""

    def observe(self, record: jax.Array, /) -> dict[str, jax.Array]:
        """Returns the observations that `obs_keys` names.

        `"pixels"` is uint8 [height, width, 3] and `"state"` is float [state_size].
        """
