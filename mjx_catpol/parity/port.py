"""The implementation under test: a task's environment, batched and jitted."""

import dataclasses
import pickle
from collections.abc import Callable
from typing import Any

import jax

from mjx_catpol.backend import Backend, detect_backend
from mjx_catpol.envs.env import ControlEnv, EnvState
from mjx_catpol.envs.registry import make_task
from mjx_catpol.envs.task import Task

IMAGE_SIZE = 64


@dataclasses.dataclass(frozen=True)
class Port:
    """The JAX port of one dm_control task. Each function compiles at its first call.

    Attributes:
      name: The task's name in `TASKS`.
      env: Its environment, with an action repeat of 1.
      init_states: `env.init_state` over a batch of keys.
      advance_states: `env.advance_state` over a batch of states and actions.
      render_scenes: `env.render_scene` over a batch of scenes.
    """

    name: str
    env: ControlEnv
    init_states: Callable[[jax.Array], EnvState]
    advance_states: Callable[[EnvState, Any], tuple[EnvState, jax.Array]]
    render_scenes: Callable[[jax.Array], jax.Array]


def load_port(
    name: str,
    task: Task | None = None,
    previous: Port | None = None,
    backend: Backend | None = None,
) -> Port:
    """Builds the port of a task.

    Args:
      name: A name in `TASKS`.
      task: An implementation to compare in place of the registered one.
      previous: Another port. If it has the same model, as most tasks of a domain do, its traced
        physics and its compiled renderer are reused.
      backend: Defaults to the backend of JAX's default device.
    """
    task = task or make_task(name)
    shared = previous if previous and _have_same_scene(task, previous.env.task) else None
    env = ControlEnv(
        task,
        obs="state",
        action_repeat=1,
        image_size=IMAGE_SIZE,
        camera=None,
        backend=backend or detect_backend(),
        physics=shared.env.physics if shared else None,
    )
    return Port(
        name=name,
        env=env,
        init_states=jax.jit(jax.vmap(env.init_state)),
        advance_states=jax.jit(jax.vmap(env.advance_state)),
        render_scenes=shared.render_scenes if shared else jax.jit(jax.vmap(env.render_scene)),
    )


def _have_same_scene(task: Task, other: Task) -> bool:
    # `MjModel` has no equality operator, and it pickles as MuJoCo's binary format.
    return (
        pickle.dumps(task.model) == pickle.dumps(other.model)
        and list(task.edited) == list(other.edited)
        and task.camera == other.camera
    )
