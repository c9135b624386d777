"""Rejects a configuration that exceeds device memory, before anything is allocated."""

import math
from collections.abc import Mapping

import jax
from jax.sharding import Mesh

from mjx_catpol.agent.settings import Spaces
from mjx_catpol.backend import Backend, cluster
from mjx_catpol.config.settings import Config
from mjx_catpol.errors import UserError
from mjx_catpol.system.host import get_usable_memory_bytes

_FLOAT_BYTES = 4
_FLOATS_PER_PARAMETER = 4  # The value, its gradient and Adam's two moments.
_UNLIMITED_BYTES = 2**62
_MAX_CACHE_FRACTION = 1 / 3


def estimate_memory(
    config: Config, spaces: Spaces, record_size: int, device_count: int
) -> dict[str, int]:
    """Returns a lower bound on the memory of a run, from its sizes alone.

    Args:
      config: The settings of the run.
      spaces: The observation shapes and the action size.
      record_size: Floats in the record from which one frame is rendered.
      device_count: Devices over which environments, replay and batches are sharded.

    Returns:
      Bytes per device for each component. A key names the component and the flags that size it.
    """
    obs_size = sum(math.prod(shape) for shape in spaces.obs.values())
    latent_size = (config.deter_size + config.stoch_size) * (config.sequence_start == "stored")
    row_bytes = _FLOAT_BYTES * (record_size + spaces.action_size + 1 + latent_size) + 1
    batch_rows = config.batch_size * config.batch_length
    imagined_rows = batch_rows // config.imagine_stride * config.horizon
    unit_count = config.deter_size + config.hidden_units + config.head_units + config.actor_units
    mode_size = 0 if config.policy == "gaussian" else config.mode_variables * config.mode_classes
    has_minimum_replay = config.replay_rows <= 2 * config.batch_length
    replay_flag = "--batch_envs" if has_minimum_replay else "--replay_steps"
    image_flag = "--image_size, " if "pixels" in spaces.obs else ""
    sharded_bytes = {
        f"replay ({replay_flag})": config.batch_envs * config.replay_rows * row_bytes,
        f"environments ({image_flag}--batch_envs)": (
            config.batch_envs * (obs_size + _FLOAT_BYTES * (record_size + unit_count))
        ),
        f"batch ({image_flag}--batch_size or --batch_length)": (
            batch_rows * (obs_size + unit_count) * _FLOAT_BYTES
        ),
        "imagination (--horizon or --batch_size)": (
            imagined_rows * (unit_count + mode_size) * _FLOAT_BYTES
        ),
    }
    has_convolutions = config.vision == "conv" and config.obs != "state"
    parameter_counts = {  # of the largest matrix of each network
        "--deter_size": 3 * config.deter_size**2,
        "--hidden_units": 3 * config.hidden_units * config.deter_size,
        "--stoch_size": 2 * config.stoch_size * config.hidden_units,
        "--head_units": config.head_units**2,
        "--actor_units": config.actor_units**2,
        "--mode_variables or --mode_classes": mode_size * config.actor_units,
        "--channels": 512 * config.channels**2 if has_convolutions else 0,
    }
    return {name: size // device_count for name, size in sharded_bytes.items()} | {
        f"weights ({flags})": _FLOATS_PER_PARAMETER * _FLOAT_BYTES * count
        for flags, count in parameter_counts.items()
    }


def check_settings_memory(config: Config, mesh: Mesh, backend: Backend) -> None:
    """Raises `UserError` if no task could fit with these settings.

    It needs no environment, whose renderer takes minutes and gigabytes to build for large frames.
    """
    image_shape = (config.image_size, config.image_size, 3)
    spaces = Spaces(obs={} if config.obs == "state" else {"pixels": image_shape}, action_size=1)
    estimate = estimate_memory(config, spaces, record_size=1, device_count=mesh.size)
    check_estimated_memory(estimate, mesh, backend)


def check_estimated_memory(estimate: Mapping[str, int], mesh: Mesh, backend: Backend) -> None:
    """Raises `UserError` if the result of `estimate_memory` exceeds the memory of a device."""
    _check_capacity(sum(estimate.values()), _find_largest_component(estimate), mesh, backend)


def check_compiled_memory(
    program: jax.stages.Compiled, estimate: Mapping[str, int], mesh: Mesh, backend: Backend
) -> None:
    """Raises `UserError` if XLA's memory analysis of `program` exceeds the memory of a device.

    The analysis includes the temporary buffers of physics and rendering. `estimate` only selects
    the flag that the message names.
    """
    if (analysis := program.memory_analysis()) is None:
        return
    argument_bytes, temporary_bytes = analysis.argument_size_in_bytes, analysis.temp_size_in_bytes
    if temporary_bytes > argument_bytes:
        largest_component = "temporary buffers (--batch_envs or --batch_size)"
    else:
        largest_component = _find_largest_component(estimate)
    _check_capacity(argument_bytes + temporary_bytes, largest_component, mesh, backend)


def can_cache_frames(
    config: Config, frame: jax.ShapeDtypeStruct, mesh: Mesh, backend: Backend
) -> bool:
    """Returns whether every host has room for one `frame` for each row of replay."""
    cache_bytes = config.batch_envs * config.replay_rows * frame.size * frame.dtype.itemsize
    exceeds_limit = cache_bytes / mesh.size > _MAX_CACHE_FRACTION * get_available_bytes(
        mesh, backend
    )
    return not cluster.reduce_max_across_hosts(exceeds_limit)[0]


def get_available_bytes(mesh: Mesh, backend: Backend) -> int:
    """Returns the memory that each local device of `mesh` may use."""
    devices = mesh.local_devices
    if backend.is_cpu:
        return get_usable_memory_bytes() // len(devices)
    return min(
        (device.memory_stats() or {}).get("bytes_limit", _UNLIMITED_BYTES) for device in devices
    )


def _find_largest_component(estimate: Mapping[str, int]) -> str:
    return max(estimate, key=estimate.__getitem__)


def _check_capacity(
    required_bytes: int, largest_component: str, mesh: Mesh, backend: Backend
) -> None:
    if required_bytes > (available_bytes := get_available_bytes(mesh, backend)):
        raise UserError(
            f"this run needs at least {required_bytes:,} bytes ({required_bytes / 1e9:,.1f} GB) "
            f"per device, but {available_bytes / 1e9:,.1f} GB is available. "
            f"Reduce the largest component: {largest_component}"
        )
