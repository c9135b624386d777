"""Gymnasium environments. Importing this module registers `mjx_catpol/TASK-v0` for each task."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike

from mjx_catpol.envs import episodes
from mjx_catpol.envs.env import ControlEnv, EnvState, load
from mjx_catpol.envs.episodes import EpisodeState
from mjx_catpol.envs.names import TASKS
from mjx_catpol.envs.task import Task
from mjx_catpol.errors import UserError

__all__ = ["GymEnv", "GymVectorEnv"]

type _Observation = np.ndarray | dict[str, np.ndarray]


class _StepOutputs(NamedTuple):
    observation: Any
    reward: Any
    truncated: Any
    fault: Any


class _BatchFunctions:
    """A task's environment, and its jitted functions of a batch. It holds no episode state.

    Compiled functions cannot be pickled, so a pickle stores the arguments of `load` instead.
    """

    def __init__(self, task: str | Task, options: dict[str, Any]) -> None:
        self._arguments = (task, options)
        env = self.env = load(task, **options)
        self.restart = jax.jit(functools.partial(episodes.restart_episodes, env))
        self.step = jax.jit(self._step_batch, donate_argnums=0)
        self.observe = jax.jit(self._observe_batch)
        self.render = jax.jit(jax.vmap(lambda state: env.render_scene(env.get_scene(state))))

    def __reduce__(self) -> tuple[Callable[..., Self], tuple[Any, ...]]:
        return type(self), self._arguments

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # It is immutable, so copies of an environment share its compiled programs.

    def _step_batch(
        self, state: EpisodeState[EnvState], actions: jax.Array, step_limit: jax.Array
    ) -> tuple[EpisodeState[EnvState], _StepOutputs]:
        """Takes one agent step, and truncates episodes that reach `step_limit` control steps."""
        state, row = episodes.tick(self.env, state, actions, restart_on_fault=False)
        state = state.replace(needs_reset=row.last | (state.env_state.steps >= step_limit))
        return state, _StepOutputs(
            observation=self._observe_batch(state),
            reward=row.reward,
            truncated=state.needs_reset,
            fault=row.fault,
        )

    def _observe_batch(self, state: EpisodeState[EnvState]) -> jax.Array | dict[str, jax.Array]:
        observations = jax.vmap(self.env.observe)(episodes.record_frames(self.env, state))
        if "state" in observations:
            observations["state"] = observations["state"].astype(jnp.float32)
        return _unwrap_single_entry(observations)


class GymVectorEnv(VectorEnv):
    """A batch of environments on the device, with NumPy inputs and outputs.

    An episode is truncated at the time limit, or when its state, reward or action is not finite.
    `info["fault"]` marks the latter, whose step repeats the previous observation with a reward of
    0. The next `step` ignores the action of a truncated environment and resets it.

    Args:
      task: As for `mjx_catpol.load`.
      num_envs: The batch size.
      render_mode: "rgb_array" or None.
      max_episode_steps: Truncates an episode after this many calls of `step`, unless the task's
        time limit is earlier. None and -1 add no limit, as in `gymnasium.make`.
      **options: The other arguments of `mjx_catpol.load`.

    Raises:
      UserError: If an argument is invalid.
    """

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP, "render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(
        self,
        task: str | Task,
        num_envs: int = 1,
        render_mode: str | None = None,
        max_episode_steps: int | None = None,
        **options: Any,
    ) -> None:
        _require_positive_integer("num_envs", num_envs)
        if max_episode_steps == -1:
            max_episode_steps = None
        if max_episode_steps is not None:
            _require_positive_integer("max_episode_steps", max_episode_steps)
        if render_mode not in (None, "rgb_array"):
            raise UserError(f"render_mode must be 'rgb_array' or None, not {render_mode!r}")
        self._functions = _BatchFunctions(task, options)
        env = self.env
        self.num_envs, self.render_mode = int(num_envs), render_mode
        agent_step_limit = int(min(max_episode_steps or env.agent_steps, env.agent_steps))
        self._step_limit = agent_step_limit * env.action_repeat
        render_fps = 1 / (env.task.control_timestep * env.action_repeat)
        self.metadata = self.metadata | {"render_fps": render_fps}
        boxes = {
            "pixels": spaces.Box(0, 255, env.image_shape, np.uint8),
            "state": spaces.Box(-np.inf, np.inf, (env.state_size,), np.float32),
        }
        space = _unwrap_single_entry({key: boxes[key] for key in env.obs_keys})
        self.single_observation_space = spaces.Dict(space) if isinstance(space, dict) else space
        self.single_action_space = spaces.Box(-1, 1, (env.action_size,), np.float32)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._episode_state: EpisodeState[EnvState] | None = None
        self._seeding_generator: np.random.Generator | None = None

    @property
    def env(self) -> ControlEnv:
        """The unbatched JAX environment."""
        return self._functions.env

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[_Observation, dict[str, Any]]:
        """Starts new episodes, and returns the observations and an empty `info`.

        Args:
          seed: Environment i is seeded with `seed + i`, or with `seed[i]`.
          options: `options["reset_mask"]`, [num_envs] bool, selects the environments to reset.
            The first call resets all of them.

        Raises:
          UserError: If `seed` or the mask has the wrong length, or the mask is not boolean.
        """
        mask = np.asarray((options or {}).get("reset_mask", np.ones(self.num_envs, bool)))
        if mask.shape != (self.num_envs,) or mask.dtype != bool:
            raise UserError(
                f"reset_mask must be a bool array of shape ({self.num_envs},),"
                f" not {mask.dtype} of shape {mask.shape}"
            )
        seeds = self._resolve_seeds(seed)
        state = self._episode_state
        if state is None:  # Every environment has a seed, which replaces its key.
            state = episodes.begin(self.env, jax.random.PRNGKey(0), self.num_envs, stagger=False)
            mask = np.ones_like(mask)
        keys, reset_state_used = np.array(state.key), np.array(state.reset_state_used)
        for index, env_seed in enumerate(seeds):
            if env_seed is not None and mask[index]:
                keys[index] = np.random.SeedSequence(env_seed).generate_state(2)
                reset_state_used[index] = True
        state = state.replace(key=keys, reset_state_used=reset_state_used)
        self._episode_state = self._functions.restart(state, mask)
        self._seeding_generator = self.np_random
        return _copy_to_host(self._functions.observe(self._episode_state)), {}

    def step(
        self, actions: ArrayLike
    ) -> tuple[_Observation, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """Applies `actions` [num_envs, action_size].

        Returns:
          Observations, rewards, `terminated` (always false), `truncated` and `info`.
        """
        actions = np.asarray(actions, np.float32)
        _require_shape("actions", actions, self.action_space)
        self._episode_state, outputs = self._functions.step(
            self._get_episode_state(), actions, self._step_limit
        )
        observation, reward, truncated, fault = _copy_to_host(outputs)
        info = {"fault": fault, "_fault": fault.copy()} if fault.any() else {}
        return observation, reward, np.zeros_like(truncated), truncated, info

    def render(self) -> tuple[np.ndarray, ...] | None:
        """Returns a uint8 [height, width, 3] frame per environment, if `render_mode` is set."""
        if self.render_mode is None:
            return None
        return tuple(np.array(self._functions.render(self._get_episode_state().env_state)))

    def _get_episode_state(self) -> EpisodeState[EnvState]:
        if self._episode_state is None:
            raise gymnasium.error.ResetNeeded("call reset() first")
        return self._episode_state

    def _resolve_seeds(self, seed: int | Sequence[int | None] | None) -> list[int | None]:
        """Returns each environment's seed, or None if it continues its random sequence."""
        if isinstance(seed, int | np.integer):
            super().reset(seed=int(seed))
            seed = None
        seeds: list[int | None] = [None] * self.num_envs if seed is None else list(seed)
        if len(seeds) != self.num_envs:
            raise UserError(f"seed must have num_envs={self.num_envs} entries, not {len(seeds)}")
        if self.np_random is self._seeding_generator:
            return seeds
        # The generator is new: this is the first reset, or the caller seeded or assigned it.
        base_seed = self.np_random_seed
        if base_seed == -1:  # Gymnasium's value for an assigned generator.
            base_seed = int(self.np_random.integers(2**63))
        return [base_seed + index if entry is None else entry for index, entry in enumerate(seeds)]


class GymEnv(gymnasium.Env):
    """One environment: a `GymVectorEnv` of size 1, with the same seeds and episodes."""

    metadata: dict[str, Any] = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, task: str | Task, render_mode: str | None = None, **options: Any) -> None:
        self._vector_env = GymVectorEnv(task, num_envs=1, render_mode=render_mode, **options)
        self.render_mode = render_mode
        self.metadata = self.metadata | {"render_fps": self._vector_env.metadata["render_fps"]}
        self.observation_space = self._vector_env.single_observation_space
        self.action_space = self._vector_env.single_action_space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[_Observation, dict[str, Any]]:
        """Starts a new episode, and returns its observation and an empty `info`."""
        super().reset(seed=seed)
        vector_env = self._vector_env
        vector_env._np_random, vector_env._np_random_seed = self.np_random, self.np_random_seed
        observations, _ = vector_env.reset()
        return _remove_batch_axis(observations), {}

    def step(self, action: ArrayLike) -> tuple[_Observation, float, bool, bool, dict[str, Any]]:
        """Applies `action` [action_size]. The results are as for `GymVectorEnv.step`."""
        _require_shape("action", action, self.action_space)
        outputs = self._vector_env.step(np.asarray(action)[None])
        observation, reward, _, truncated, info = _remove_batch_axis(outputs)
        return observation, float(reward), False, bool(truncated), {"fault": True} if info else {}

    def render(self) -> np.ndarray | None:
        """Returns a uint8 [height, width, 3] frame, if `render_mode` is set."""
        frames = self._vector_env.render()
        return frames[0] if frames else None


def _require_positive_integer(name: str, value: object) -> None:
    if not isinstance(value, int | np.integer) or value < 1:
        raise UserError(f"{name} must be a positive integer, not {value!r}")


def _require_shape(name: str, value: ArrayLike, space: spaces.Space) -> None:
    if np.shape(value) != space.shape:
        raise UserError(f"{name} must have shape {space.shape}, not {np.shape(value)}")


def _unwrap_single_entry[ValueT](entries: dict[str, ValueT]) -> ValueT | dict[str, ValueT]:
    return entries if len(entries) > 1 else next(iter(entries.values()))


def _copy_to_host[TreeT](tree: TreeT) -> TreeT:
    """Returns writable NumPy copies, because callers modify observations in place."""
    return jax.tree.map(np.array, tree)


def _remove_batch_axis[TreeT](tree: TreeT) -> TreeT:
    return jax.tree.map(lambda leaf: leaf[0], tree)


for _name in TASKS:
    gymnasium.register(
        f"mjx_catpol/{_name}-v0",
        entry_point=f"{__name__}:GymEnv",
        vector_entry_point=f"{__name__}:GymVectorEnv",
        kwargs={"task": _name},
    )
