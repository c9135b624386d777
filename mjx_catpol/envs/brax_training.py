"""The batched wrappers that brax's trainers take as `wrap_env_fn`.

brax's default wrapper starts every episode of an environment from one cached state, and treats
`done` at the time limit as termination.
"""

import jax
import jax.numpy as jnp

from mjx_catpol.backend.libraries import State, Wrapper
from mjx_catpol.envs import episodes
from mjx_catpol.envs.env import ControlEnv, EnvState
from mjx_catpol.envs.episodes import EpisodeState
from mjx_catpol.errors import UserError

__all__ = ["wrap", "wrap_flat"]

type _Observation = jax.Array | dict[str, jax.Array]

# brax's vision networks, augmentation and normalizer identify images by the prefix "pixels/".
_BRAX_KEYS = {"pixels": "pixels/view_0", "state": "state"}


def wrap(
    env: ControlEnv, episode_length: int, action_repeat: int = 1, randomization_fn: object = None
) -> Wrapper:
    """Returns `env` batched for brax's PPO, with a newly sampled initial state for every episode.

    An observation is a dictionary of the entries that `env.obs_keys` names: "state", and
    "pixels/view_0", which is float32 in [0, 1].

    Args:
      env: A result of `mjx_catpol.load`.
      episode_length: Must be `env.agent_steps`.
      action_repeat: Must be 1. Set the action repeat in `mjx_catpol.load`.
      randomization_fn: Must be None.

    Raises:
      UserError: If an argument has any other value.
    """
    _validate_arguments(env, episode_length, action_repeat, randomization_fn)
    return _AutoResetWrapper(env, is_flat=False)


def wrap_flat(
    env: ControlEnv, episode_length: int, action_repeat: int = 1, randomization_fn: object = None
) -> Wrapper:
    """Like `wrap`, but an observation is the state vector, which brax's SAC, ARS and ES require.

    Raises:
      UserError: If `env` observes pixels, or `wrap` would reject the arguments.
    """
    _validate_arguments(env, episode_length, action_repeat, randomization_fn)
    if "pixels" in env.obs_keys:
        raise UserError('wrap_flat cannot provide pixels: load the environment with obs="state"')
    return _AutoResetWrapper(env, is_flat=True)


def _validate_arguments(
    env: ControlEnv, episode_length: int, action_repeat: int, randomization_fn: object
) -> None:
    # The batch is built from `init_state` and `advance_state`, which bypass these two methods.
    if (type(env).reset, type(env).step) != (ControlEnv.reset, ControlEnv.step):
        raise UserError(
            f"env must be a result of mjx_catpol.load; the reset and step of {type(env).__name__}"
            " would be ignored. Apply other wrappers to the batched environment"
        )
    if episode_length != env.agent_steps or action_repeat != 1 or randomization_fn is not None:
        raise UserError(
            f"pass episode_length={env.agent_steps} (the env's agent_steps), and neither"
            " action_repeat nor randomization_fn"
        )


class _AutoResetWrapper(Wrapper):
    """As in brax, the step that ends an episode returns the first observation of the next.

    `info["final_obs"]` is the observation before that reset, and equals `obs` on other steps.
    """

    def __init__(self, env: ControlEnv, *, is_flat: bool) -> None:
        super().__init__(env)
        self._is_flat = is_flat

    @property
    def observation_size(self) -> int | dict[str, tuple[int, ...]]:
        if self._is_flat:
            return self.env.state_size
        return {_BRAX_KEYS[key]: self.env.observation_size[key] for key in self.env.obs_keys}

    def reset(self, rng: jax.Array) -> State:
        unstarted = episodes.begin(self.env, rng[0], len(rng), stagger=False)
        # As under brax's `VmapWrapper`, environment i depends only on `rng[i]`.
        unstarted = unstarted.replace(key=jax.random.key_data(rng))
        started = episodes.restart_episodes(self.env, unstarted, unstarted.needs_reset)
        obs = self._observe_batch(started)
        return self._make_brax_state(
            before_reset=started,
            after_reset=started,
            obs=obs,
            final_obs=obs,
            reward=jnp.zeros(len(rng)),
            fault=jnp.zeros(len(rng), bool),
        )

    def step(self, state: State, action: jax.Array) -> State:
        stepped, row = episodes.tick(self.env, state.pipeline_state, action, restart_on_fault=False)
        restarted = episodes.restart_episodes(self.env, stepped, row.last)
        obs = self._observe_batch(restarted)
        next_state = self._make_brax_state(
            before_reset=stepped,
            after_reset=restarted,
            obs=obs,
            # Only a step that ends an episode renders a second batch of frames.
            final_obs=jax.lax.cond(
                row.last.any(), lambda: self._observe_batch(stepped), lambda: obs
            ),
            reward=row.reward,
            fault=row.fault,
        )
        # Outer wrappers store their own entries in `metrics` and `info`.
        return next_state.replace(
            metrics=state.metrics | next_state.metrics, info=state.info | next_state.info
        )

    def _observe_batch(self, state: EpisodeState[EnvState]) -> _Observation:
        observations = jax.vmap(self.env.observe)(episodes.record_frames(self.env, state))
        if self._is_flat:
            return observations["state"]
        if "pixels" in observations:
            observations["pixels"] = observations["pixels"].astype(jnp.float32) / 255
        return {_BRAX_KEYS[key]: value for key, value in observations.items()}

    def _make_brax_state(
        self,
        *,
        before_reset: EpisodeState[EnvState],
        after_reset: EpisodeState[EnvState],
        obs: _Observation,
        final_obs: _Observation,
        reward: jax.Array,
        fault: jax.Array,
    ) -> State:
        done, fault = before_reset.needs_reset.astype(reward.dtype), fault.astype(reward.dtype)
        # The step of a fault does not advance the state, but it is a step of the episode.
        agent_steps = jnp.ceil(before_reset.env_state.steps / self.env.action_repeat) + fault
        metrics = {"fault": fault}  # brax reports its mean as "eval/episode_fault".
        return State(
            pipeline_state=after_reset,
            obs=obs,
            reward=reward,
            done=done,
            metrics=metrics,
            info={
                "steps": agent_steps,
                "truncation": done,
                "time_out": done - fault,
                "final_obs": final_obs,
                "episode_done": done,
                "episode_metrics": {
                    "sum_reward": before_reset.score,
                    "length": agent_steps,
                    **metrics,
                },
            },
        )
