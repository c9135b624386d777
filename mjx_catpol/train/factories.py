"""Builds the environment, the device mesh and the cache key that a `Config` describes."""

import dataclasses

import jax
from jax.sharding import Mesh

from mjx_catpol.backend import Backend, cluster
from mjx_catpol.config.settings import Config
from mjx_catpol.envs import names
from mjx_catpol.envs.env import ControlEnv, load

# No compiled program reads these.
_HOST_SETTINGS = (
    "seed",
    "logdir",
    "steps",
    "minutes",
    "log_every",
    "eval_every",
    "eval_episodes",
    "checkpoint_minutes",
    "wandb",
    "profile",
)


def load_env(config: Config, backend: Backend) -> ControlEnv:
    """Returns the environment that a run with these settings trains on."""
    return load(
        config.env,
        obs=config.obs,
        action_repeat=config.action_repeat,
        image_size=config.image_size,
        camera=config.camera,
        backend=backend,
    )


def make_mesh(config: Config, backend: Backend) -> Mesh:
    """Returns the devices that a run with these settings trains on."""
    return cluster.make_mesh(backend, config.batch_envs, config.batch_size, config.devices)


def make_trace_key(config: Config, mesh: Mesh, backend: Backend) -> str | None:
    """Returns the key of a run's programs for `cache_trace`, or None if they cannot be cached.

    A task file can run any code, and every host must verify its own kernels.
    """
    if config.env not in names.SUITE or jax.process_count() > 1:
        return None
    settings = {
        field.name: getattr(config, field.name)
        for field in dataclasses.fields(config)
        if field.compare and field.name not in _HOST_SETTINGS
    }
    return repr((settings, mesh.device_ids.tolist(), backend))
