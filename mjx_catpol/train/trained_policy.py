"""Loads the policy of a run, to act in any simulator."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from mjx_catpol.agent.factory import make_agent
from mjx_catpol.agent.protocol import Agent, Observations
from mjx_catpol.backend import detect_backend
from mjx_catpol.config.settings import Config
from mjx_catpol.errors import UserError
from mjx_catpol.storage import checkpoints, run_directory

__all__ = ["MemoryState", "TrainedPolicy", "load_policy"]


class MemoryState(struct.PyTreeNode):
    """The state that a policy carries between the time steps of B episodes.

    Attributes:
      latent: [B, ...], the agent's recurrent state.
      action: [B, action_size], the latest action.
      mode: [B, N], the class index of each of the N variables of that action's mode.
    """

    latent: Any
    action: Array
    mode: Array


class TrainedPolicy[WeightsT]:
    """An agent with fixed weights. `act` is pure, so it works under `jit`, `vmap` and `scan`.

    Example:

        memory = None  # at the start of each episode
        action, memory = policy.act(state.obs, memory)

    Attributes:
      config: The settings of the run. For a task file, `env` is a description, not a loadable path.
      agent: The agent.
      weights: The averaged weights of the run's latest checkpoint.
      step: The step count of that checkpoint.
    """

    def __init__(
        self, config: Config, agent: Agent[WeightsT, Any, Any], weights: WeightsT, step: int
    ) -> None:
        self.config, self.agent, self.weights, self.step = config, agent, weights, step
        self._jitted_advance_memory = jax.jit(self._advance_memory)

    def reset(self, batch_size: int = 1) -> MemoryState:
        """Returns the memory that precedes an episode, for a scan, whose carry cannot be None."""
        variable_count, _ = self.agent.mode_shape
        return MemoryState(
            latent=self.agent.init_policy_state(batch_size),
            action=jnp.zeros((batch_size, self.agent.spaces.action_size)),
            mode=jnp.zeros((batch_size, variable_count), jnp.int32),
        )

    def act(
        self,
        obs: Mapping[str, ArrayLike],
        memory: MemoryState | None = None,
        key: Array | None = None,
    ) -> tuple[Array, MemoryState]:
        """Selects the action for one observation, or for a batch of them.

        Args:
          obs: The observations by name, with or without one leading batch axis. Those that the
            policy was not trained on are ignored.
          memory: The result of the previous call, or None at the start of an episode.
          key: The PRNG key for sampling. Without one, the action is greedy.

        Returns:
          The action in [-1, 1], batched if `obs` is, and the next memory, which always is.

        Raises:
          UserError: If an observation is missing or has the wrong shape or dtype, or if the batch
            sizes of `memory` and `obs` differ.
        """
        arrays = {name: self._validate_observation(obs, name) for name in self.agent.spaces.obs}
        name, shape = next(iter(self.agent.spaces.obs.items()))
        is_batched = arrays[name].ndim > len(shape)
        batch_size = len(arrays[name]) if is_batched else 1
        if memory is None:
            memory = self.reset(batch_size)
        elif len(memory.action) != batch_size:
            raise UserError(f"memory has batch size {len(memory.action)}, but obs has {batch_size}")
        next_memory = self._jitted_advance_memory(self.weights, arrays, memory, key)
        return (next_memory.action if is_batched else next_memory.action[0]), next_memory

    def _validate_observation(self, obs: Mapping[str, ArrayLike], name: str) -> Array:
        shape = self.agent.spaces.obs[name]
        if not isinstance(obs, Mapping) or name not in obs:
            raise UserError(f"obs must be a dict with the key {name!r}")
        array = jnp.asarray(obs[name])
        if shape not in (array.shape, array.shape[1:]):
            raise UserError(
                f"obs[{name!r}] must have shape {shape}, with an optional batch axis, "
                f"not {array.shape}"
            )
        if name == "pixels" and array.dtype != jnp.uint8:
            raise UserError(f"obs['pixels'] must be uint8, not {array.dtype}")
        return array

    def _advance_memory(
        self, weights: WeightsT, obs: Observations, memory: MemoryState, key: Array | None
    ) -> MemoryState:
        obs = {name: x.reshape(-1, *self.agent.spaces.obs[name]) for name, x in obs.items()}
        first = jnp.zeros(len(memory.action), bool)  # The memory from `reset` is already reset.
        latent, decision = self.agent.act(weights, memory.latent, obs, memory.action, first, key)
        return MemoryState(latent=latent, action=decision.action, mode=decision.mode.argmax(-1))


def load_policy(run: str | os.PathLike[str]) -> TrainedPolicy:
    """Returns the policy of a run's latest checkpoint, on the default device.

    It neither loads the task nor executes a task file.

    Args:
      run: The run directory.

    Raises:
      UserError: If `run` is not a run directory, or has no valid checkpoint.
    """
    directory = Path(run).expanduser()
    spaces = run_directory.read_spaces(directory)
    settings = run_directory.read_settings(directory, require_task=False)
    config = Config(**settings | {"logdir": directory})
    if "env" not in settings:  # The default would name another task, and the path is untrusted.
        filename = Path(str(run_directory.read_config(directory).get("env"))).name
        object.__setattr__(config, "env", f"<task file {filename}>")
    checkpoint = checkpoints.CheckpointStore(directory).find_latest_valid("weights")
    if checkpoint is None:
        run_directory.check_checkpoints_not_lost(directory)
        raise UserError(f"{directory} has no checkpoint yet")
    agent = make_agent(config, spaces, detect_backend())
    sharding = jax.sharding.make_single_device_sharding(jax.local_devices()[0])
    abstract_weights = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        jax.eval_shape(agent.init, jax.random.PRNGKey(0)).averaged_weights,
    )
    weights = checkpoints.restore_weights(checkpoint, abstract_weights)
    return TrainedPolicy(config, agent, weights, step=checkpoint.counters.step)
