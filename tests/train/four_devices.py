"""Checks that need four devices. `test_sharding.py` runs this module in a process that has them."""

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from mjx_catpol import Config, UserError
from mjx_catpol.agent.dreamer.agent import DreamerAgent
from mjx_catpol.backend import CPU_BACKEND, make_accelerator_backend
from mjx_catpol.backend.cluster import DEVICE_AXIS
from mjx_catpol.train.factories import make_mesh
from tests.helpers.agents import (
    KEY,
    PIXEL_AND_STATE_SPACES,
    compute_relative_error,
    lower_loop_for_cuda,
    make_random_batch,
)

CONFIG = Config(preset="debug", batch_size=8)


def check_mesh_size_divides_batches():
    assert make_mesh(CONFIG, CPU_BACKEND).size == 4
    assert make_mesh(Config(batch_envs=9, batch_size=6), CPU_BACKEND).size == 3
    assert make_mesh(Config(preset="paper"), CPU_BACKEND).size == 2
    with pytest.raises(UserError, match="--batch_envs 9"):
        make_mesh(Config(batch_envs=9, devices=4), CPU_BACKEND)


def check_sharded_gradients_match_single_device():
    agent = DreamerAgent(CONFIG, PIXEL_AND_STATE_SPACES, CPU_BACKEND)
    sharded_agent = DreamerAgent(CONFIG, PIXEL_AND_STATE_SPACES, CPU_BACKEND, DEVICE_AXIS)
    rng = np.random.default_rng(0)
    weights = jax.tree.map(  # The perturbation leaves no layer zero.
        lambda x: np.asarray(x) + np.float32(rng.normal(0, 0.1, x.shape)),
        jax.jit(agent.init)(KEY).weights,
    )
    compute_sharded_gradients = jax.shard_map(
        sharded_agent.compute_gradients,
        mesh=make_mesh(CONFIG, CPU_BACKEND),
        in_specs=(PartitionSpec(), PartitionSpec(DEVICE_AXIS), PartitionSpec(DEVICE_AXIS)),
        out_specs=(PartitionSpec(), PartitionSpec(), PartitionSpec(DEVICE_AXIS)),
        check_vma=False,
    )
    arguments = (weights, *make_random_batch(CONFIG, PIXEL_AND_STATE_SPACES))
    expected_grads, expected_metrics, _ = jax.jit(agent.compute_gradients)(*arguments)
    grads, metrics, _ = jax.jit(compute_sharded_gradients)(*arguments)
    for name, expected in expected_grads.items():
        error = compute_relative_error(grads[name], expected)
        assert error < 1e-5, f"the gradient of {name} has relative error {error:.1e}"
    for name, expected in expected_metrics.items():
        np.testing.assert_allclose(metrics[name], expected, rtol=1e-4, err_msg=name)


def check_sharded_loop_lowers_for_cuda():
    text = lower_loop_for_cuda(Config(preset="gpu", devices=4), make_accelerator_backend())
    assert "mhlo.num_partitions = 4" in text
    assert "all_reduce" in text
    assert "callback" not in text


if __name__ == "__main__":
    check_mesh_size_divides_batches()
    check_sharded_gradients_match_single_device()
    check_sharded_loop_lowers_for_cuda()
