"""This package's workloads. Each `prepare_*` function builds the `TimedFn` of a case."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mjx_catpol.agent.factory import make_agent
from mjx_catpol.agent.protocol import Batch
from mjx_catpol.backend import Backend, cluster, detect_backend
from mjx_catpol.benchmark.cases import ACTION_REPEAT, Case, TimedFn
from mjx_catpol.benchmark.states import sample_actions, sample_states
from mjx_catpol.config.settings import Config
from mjx_catpol.envs import episodes
from mjx_catpol.envs.env import ControlEnv, EnvState, load
from mjx_catpol.envs.episodes import EpisodeState
from mjx_catpol.train.factories import load_env, make_mesh
from mjx_catpol.train.loop import TrainingLoop, WorkCounts, get_spaces

_UPDATES_PER_CHUNK = 8
_UNLIMITED = np.int32(2**30)


def prepare_physics(case: Case) -> TimedFn:
    """Returns a function that advances a batch by one control step, with reward and observation."""
    env = load(case.task, "state", action_repeat=1)
    actions = sample_actions(case.batch_size, env.action_size)
    return prepare_vmapped_call(case, env.advance_state, _sample_env_states(case, env), actions)


def prepare_render(case: Case) -> TimedFn:
    """Returns a function that renders a batch of frames."""
    env = load(case.task, "state", image_size=case.image_size)
    scenes = jax.vmap(env.get_scene)(_sample_env_states(case, env))
    return prepare_vmapped_call(case, env.render_scene, scenes)


def prepare_step(case: Case) -> TimedFn:
    """Returns a function that steps and renders a batch of episodes, including their resets."""
    env = load(case.task, "pixels", action_repeat=ACTION_REPEAT, image_size=case.image_size)
    episode_state = episodes.begin(env, jax.random.key(0), case.batch_size, stagger=False)
    episode_state = _set_sampled_states(case, episode_state)

    def step_and_observe(
        episode_state: EpisodeState[EnvState], actions: jax.Array
    ) -> tuple[EpisodeState[EnvState], dict[str, jax.Array]]:
        episode_state, row = episodes.tick(env, episode_state, actions)
        return episode_state, jax.vmap(env.observe)(row.record)

    sharded_step, (episode_state,) = _shard_call(case, step_and_observe, episode_state)

    def run_step() -> int:
        nonlocal episode_state
        actions = sample_actions(case.batch_size, env.action_size)
        episode_state, obs = sharded_step(episode_state, actions)
        jax.block_until_ready(obs)
        return case.batch_size

    return run_step


def prepare_gymnasium_step(case: Case) -> TimedFn:
    """Returns a function that does the work of `prepare_step` through the Gymnasium interface."""
    from mjx_catpol.envs.gym import GymVectorEnv  # Deferred, because Gymnasium is optional.

    envs = GymVectorEnv(
        case.task, case.batch_size, action_repeat=ACTION_REPEAT, image_size=case.image_size
    )
    envs.reset(seed=0)
    # Gymnasium's interface cannot set a state.
    envs._episode_state = _set_sampled_states(case, envs._get_episode_state())

    def run_step() -> int:
        envs.step(sample_actions(case.batch_size, envs.env.action_size))
        return case.batch_size

    return run_step


def prepare_update(case: Case, backend: Backend | None = None) -> TimedFn:
    """Returns a function that updates the world model, actor and critic on random frames."""
    config, backend = _make_config(case), backend or detect_backend()
    env, key = load_env(config, backend), jax.random.PRNGKey(0)
    agent = make_agent(config, get_spaces(env), backend)
    rng, shape = np.random.default_rng(0), (config.batch_size, config.batch_length)
    frames = rng.integers(256, size=(*shape, *env.image_shape), dtype=np.uint8)
    batch = Batch(
        obs=agent.compress_observations({"pixels": jnp.asarray(frames)}),
        action=jnp.asarray(rng.random((*shape, env.action_size))),
        reward=jnp.asarray(rng.random(shape)),
        first=jnp.zeros(shape, bool),
        policy_state=agent.init_policy_state(config.batch_size),
    )
    learner_state = jax.jit(agent.init)(key)
    keys = jax.random.split(key, config.batch_size)
    return _make_timed_fn(jax.jit(agent.update), learner_state, batch, keys, item_count=1)


def prepare_loop(case: Case) -> TimedFn:
    """Returns a function that runs one chunk of training. Its first call prefills replay."""
    config = _make_config(
        case, batch_envs=case.batch_size, devices=case.device_count, pretrain_updates=0
    )
    backend = detect_backend()
    loop = TrainingLoop(config, load_env(config, backend), make_mesh(config, backend), backend)
    loop_state = loop.init_state(np.uint32(0))
    steps_per_tick = case.batch_size * config.action_repeat
    ticks_per_chunk = math.ceil(_UPDATES_PER_CHUNK * config.train_every / steps_per_tick)
    tick_count = config.prefill_ticks

    def run_chunk() -> int:
        nonlocal loop_state, tick_count
        limits = WorkCounts(steps=_UNLIMITED, ticks=np.int32(tick_count), updates=_UNLIMITED)
        loop_state, completed = loop.run_chunk(loop_state, limits)
        tick_count = ticks_per_chunk
        return int(completed.steps)

    return run_chunk


def prepare_vmapped_call(case: Case, function: Callable[..., Any], *args: Any) -> TimedFn:
    """Returns a function that applies `function` to a batch, sharded over the case's devices.

    Args:
      case: Gives the batch size and the device count.
      function: A JAX function of one environment.
      *args: Its arguments, as pytrees with a leading axis of `case.batch_size`.
    """
    sharded_function, sharded_args = _shard_call(case, jax.vmap(function), *args)
    return _make_timed_fn(sharded_function, *sharded_args, item_count=case.batch_size)


def _shard_call(
    case: Case, function: Callable[..., Any], *args: Any
) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """Returns `function`, jitted, and `args`, both sharded along the batch axis."""
    device_count = case.device_count or 1
    mesh = cluster.make_mesh(detect_backend(), case.batch_size, case.batch_size, device_count)
    spec = jax.P(cluster.DEVICE_AXIS)
    if device_count > 1:
        function = jax.shard_map(
            function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False
        )
    sharding = jax.NamedSharding(mesh, spec)
    jitted = jax.jit(function, in_shardings=sharding, out_shardings=sharding)
    return jitted, jax.device_put(args, sharding)


def _make_timed_fn(function: Callable[..., Any], *args: Any, item_count: int) -> TimedFn:
    """Returns a blocking call with fixed `args`, so that every window times the same inputs."""

    def run_call() -> int:
        jax.block_until_ready(function(*args))
        return item_count

    return run_call


def _make_config(case: Case, **settings: Any) -> Config:
    config = Config(env=case.task, preset=case.preset, image_size=case.image_size, **settings)
    config.validate_combinations()
    return config


def _sample_env_states(case: Case, env: ControlEnv) -> EnvState:
    return sample_states(case, lambda physics: env.from_dm_control(physics).pipeline_state)


def _set_sampled_states(
    case: Case, episode_state: EpisodeState[EnvState]
) -> EpisodeState[EnvState]:
    """Returns `episode_state` with every environment at a sampled mid-episode state."""
    env_states = jax.device_put(_sample_env_states(case, load(case.task, "state")))
    needs_reset = jnp.zeros_like(episode_state.needs_reset)
    return episode_state.replace(env_state=env_states, needs_reset=needs_reset)
