"""Devices and hosts. Every process runs the same code; process 0, the leader, also does the I/O."""

import contextlib
import ipaddress
import math
import os
import re
import socket
from collections.abc import Callable

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from mjx_catpol.backend.selection import Backend
from mjx_catpol.errors import RunError, UserError
from mjx_catpol.system.console import print_warning
from mjx_catpol.system.host import count_usable_cores

DEVICE_AXIS = "devices"
_HEARTBEAT_TIMEOUT_SECONDS = 30  # An unresponsive or failed host ends the run after this time.
_BIND_ADDRESS_VARIABLE = "JAX_COORDINATOR_BIND_ADDRESS"
_MAX_PORT = 65535
_MAX_DEFAULT_CPU_DEVICES = 4  # Every device repeats the optimizer step, so more gain little.
# By default XLA aborts if a CPU collective waits for 40 s, as after Ctrl-Z or a system suspend.
_COLLECTIVE_TIMEOUT_FLAGS = " ".join(
    f"--xla_cpu_collective_call_{action}_timeout_seconds={10**9}"
    for action in ("warn_stuck", "terminate")
)


def initialize_devices(
    devices: int | None = None,
    distributed: bool = False,
    coordinator: str | None = None,
    processes: int | None = None,
    process_id: int | None = None,
) -> None:
    """Connects to the other hosts, or creates CPU devices. Call it before any other use of JAX.

    Args:
      devices: The number of CPU devices on a single host. The default is one per core, up to four.
      distributed: Whether to read the cluster's layout from a scheduler such as SLURM.
      coordinator: `HOST:PORT` of process 0, for a cluster without a scheduler. Process 0 listens
        on only this address, unless `JAX_COORDINATOR_BIND_ADDRESS` names another.
      processes: The number of processes. Required with `coordinator`.
      process_id: The index of this process. Required with `coordinator`.

    Raises:
      UserError: If the arguments are inconsistent, process 0 cannot listen on `coordinator`, or
        `distributed` finds no scheduler.
    """
    if (coordinator, processes, process_id) != (None, None, None):
        if coordinator is None or processes is None or process_id is None:
            raise UserError("--coordinator, --processes and --process_id must be set together")
        match = re.fullmatch(r".+:(\d{1,5})", coordinator)
        if not match or not 0 < int(match[1]) <= _MAX_PORT:
            raise UserError(f"--coordinator must be HOST:PORT, not {coordinator!r}")
        if not 0 <= process_id < processes:
            raise UserError(
                f"--process_id must be at least 0 and less than --processes {processes}, "
                f"not {process_id}"
            )
    elif not distributed:
        _create_cpu_devices(devices)
        return
    # JAX's default is every address of the host, and its coordinator has no authentication.
    bind_address = os.environ.get(_BIND_ADDRESS_VARIABLE)
    if coordinator and process_id == 0 and not bind_address:
        _check_bind_address(coordinator)
    bind_address = bind_address or coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS")
    # The preemption service would intercept SIGTERM, on which a run saves a checkpoint.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            coordinator_address=coordinator,
            coordinator_bind_address=bind_address,
            num_processes=processes,
            process_id=process_id,
            heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
            shutdown_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
        )
    except ValueError as error:
        raise UserError(
            f"--distributed found no scheduler ({error}); "
            "set --coordinator, --processes and --process_id instead"
        ) from None


def make_mesh(backend: Backend, batch_envs: int, batch_size: int, device_count: int | None) -> Mesh:
    """Returns a mesh with the single axis `DEVICE_AXIS`.

    Args:
      backend: The backend of the devices.
      batch_envs: Environments, over all devices.
      batch_size: Sequences per update, over all devices.
      device_count: Devices to use. If None, a single host uses the largest count that divides
        `batch_envs` and, on a CPU, `batch_size`. Several hosts always use all devices.

    Raises:
      UserError: If `device_count` is unavailable or does not divide `batch_envs`.
    """
    available_count = jax.device_count()
    mesh_size = device_count or available_count
    if mesh_size > available_count:
        raise UserError(f"--devices {mesh_size} exceeds the {available_count} available")
    if jax.process_count() > 1 and mesh_size != available_count:
        raise UserError(f"a multi-host run uses all {available_count} devices; omit --devices")
    if device_count is None and jax.process_count() == 1:
        # On a CPU, rounding up the batch size costs more than an additional device gains.
        dividend = math.gcd(batch_envs, batch_size) if backend.is_cpu else batch_envs
        mesh_size = max(size for size in range(1, available_count + 1) if dividend % size == 0)
    if batch_envs % mesh_size:
        raise UserError(f"--batch_envs {batch_envs} must be a multiple of the {mesh_size} devices")
    return Mesh(np.array(jax.devices()[:mesh_size]), (DEVICE_AXIS,))


def is_leader() -> bool:
    """Returns whether this is process 0."""
    return jax.process_index() == 0


def reduce_max_across_hosts(*values: float) -> list[float]:
    """Returns the maximum of each value over all hosts, in float32. Every host must call this."""
    if jax.process_count() == 1:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.float32)).max(0).tolist()


def synchronize_hosts() -> None:
    """Blocks until every host has called this."""
    reduce_max_across_hosts(0)


def run_on_leader[T](function: Callable[[], T]) -> T | None:
    """Calls `function` on the leader while the other hosts wait. Every host must call this.

    Returns:
      The result of `function` on the leader, and None on the other hosts.

    Raises:
      UserError: On the leader, if `function` raises it.
      RunError: On the leader, if `function` raises it; on the other hosts, if it raises either.
    """
    result, leader_error = None, None
    if is_leader():
        try:
            result = function()
        except (UserError, RunError) as error:
            leader_error = error
    (has_failed,) = reduce_max_across_hosts(leader_error is not None)
    if has_failed:
        raise leader_error or RunError("process 0 stopped the run; see its output for the cause")
    return result


def _check_bind_address(coordinator: str) -> None:
    """Raises `UserError` if this host cannot listen on `coordinator`, where JAX would crash."""
    host, _, port = coordinator.rpartition(":")
    hint = f"set {_BIND_ADDRESS_VARIABLE} to listen on another address"
    try:
        family = socket.AF_INET6 if host.startswith("[") else socket.AF_UNSPEC
        candidates = socket.getaddrinfo(host.strip("[]"), port, family, socket.SOCK_STREAM)
        family, *_, address = min(candidates)  # IPv4 first: a container may have no IPv6.
        socket.create_server(address, family=family).close()
    except (OSError, UnicodeError) as error:
        raise UserError(f"cannot listen on --coordinator {coordinator}: {error}; {hint}") from None
    # Debian's /etc/hosts maps the host's own name to 127.0.1.1.
    if (
        host not in ("localhost", address[0], "[::1]")
        and ipaddress.ip_address(address[0]).is_loopback
    ):
        print_warning(
            f"--coordinator {host} resolves to {address[0]}, which other hosts cannot reach; "
            f"name this host by its IP address, or {hint}"
        )


def _create_cpu_devices(device_count: int | None) -> None:
    """Creates several CPU devices, because XLA runs each device's small kernels on one core."""
    xla_flags = os.environ.get("XLA_FLAGS", "")
    if device_count is None:
        if (
            jax.config.values["jax_num_cpu_devices"] > 0
            or "host_platform_device_count" in xla_flags
        ):
            return
        device_count = min(count_usable_cores(), _MAX_DEFAULT_CPU_DEVICES)
    if device_count > 1:
        # If JAX is already initialized, `make_mesh` validates the existing devices.
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", device_count)
            os.environ["XLA_FLAGS"] = f"{_COLLECTIVE_TIMEOUT_FLAGS} {xla_flags}"
