"""The address on which the coordinator listens."""

import socket
from unittest import mock

import jax
import pytest

from mjx_catpol import UserError
from mjx_catpol.backend import cluster


@pytest.fixture
def initialize(monkeypatch):
    """A mock of `jax.distributed.initialize`."""
    monkeypatch.delenv("JAX_COORDINATOR_BIND_ADDRESS", raising=False)
    monkeypatch.setattr(jax.distributed, "initialize", mock.Mock())
    monkeypatch.setattr(jax.config, "update", mock.Mock())
    return jax.distributed.initialize


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1"])
def test_coordinator_binds_named_address(host, initialize, capsys):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"{host}:{listener.getsockname()[1]}"
    cluster.initialize_devices(coordinator=address, processes=2, process_id=0)
    assert initialize.call_args.kwargs["coordinator_bind_address"] == address
    assert not capsys.readouterr().err


def test_bind_address_variable_overrides_coordinator(initialize, monkeypatch):
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", "127.0.0.1:9000")
    cluster.initialize_devices(coordinator="localhost:9000", processes=2, process_id=0)
    assert initialize.call_args.kwargs["coordinator_bind_address"] == "127.0.0.1:9000"


def test_coordinator_rejects_port_in_use(initialize):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        with pytest.raises(UserError, match=f"cannot listen on --coordinator {address}"):
            cluster.initialize_devices(coordinator=address, processes=2, process_id=0)
    initialize.assert_not_called()
