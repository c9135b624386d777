"""The parts of training, each as a function and abstract arguments, for cross-compilation."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mjx_catpol.agent.factory import make_agent
from mjx_catpol.agent.protocol import Batch
from mjx_catpol.backend import Backend
from mjx_catpol.config.settings import Config
from mjx_catpol.envs.env import ControlEnv
from mjx_catpol.train.loop import get_spaces

type Part = tuple[Callable[..., Any], *tuple[Any, ...]]  # A function, and its arguments.


def make_update(config: Config, env: ControlEnv, backend: Backend) -> Part:
    """Returns one update of the learner."""
    agent = make_agent(config, get_spaces(env), backend)
    shape = (config.batch_size, config.batch_length)
    obs = jax.eval_shape(jax.vmap(jax.vmap(env.observe)), _make_floats(*shape, env.record_size))
    batch = Batch(
        obs=jax.eval_shape(agent.compress_observations, obs),
        action=_make_floats(*shape, env.action_size),
        reward=_make_floats(*shape),
        first=jnp.zeros(shape, bool),
        policy_state=agent.init_policy_state(config.batch_size),
    )
    keys = _make_keys(config.batch_size)
    return agent.update, jax.eval_shape(agent.init, keys[0]), batch, keys


def make_physics(config: Config, env: ControlEnv, backend: Backend) -> Part:
    """Returns one action of every environment, with its repeats, rewards and observations."""
    state = jax.eval_shape(jax.vmap(env.init_state), _make_keys(config.batch_envs))
    return jax.vmap(env.advance_state), state, _make_floats(config.batch_envs, env.action_size)


def make_reset(config: Config, env: ControlEnv, backend: Backend) -> Part:
    """Returns the sampling of an initial state for every environment."""
    return jax.vmap(env.init_state), _make_keys(config.batch_envs)


def make_render(config: Config, env: ControlEnv, backend: Backend) -> Part:
    """Returns the rendering of a frame for every environment."""
    return jax.vmap(env.render_scene), _make_floats(config.batch_envs, env.scene_size)


PARTS = {"update": make_update, "physics": make_physics, "reset": make_reset, "render": make_render}


def _make_floats(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, np.float32)


def _make_keys(count: int) -> Any:
    return np.zeros((count, 2), np.uint32)
