"""Inputs and measurements for tests of the agent."""

import jax
import numpy as np

from mjx_catpol.agent.dreamer.world_model import LatentState
from mjx_catpol.agent.protocol import Batch
from mjx_catpol.agent.settings import Spaces
from mjx_catpol.compiler.kernel.cuda import CUSTOM_CALL_TARGET
from mjx_catpol.train.factories import load_env, make_mesh
from mjx_catpol.train.loop import TrainingLoop
from tests.helpers.physics import stub_nvrtc

KEY = np.zeros(2, np.uint32)  # jax.random.PRNGKey(0)
PIXEL_AND_STATE_SPACES = Spaces(obs={"pixels": (16, 16, 3), "state": (3,)}, action_size=2)


def make_random_batch(config, spaces):
    """Returns the `batch` and `keys` arguments of `Agent.update`."""
    rng, shape = np.random.default_rng(0), (config.batch_size, config.batch_length)
    obs = {"pixels": rng.integers(0, 256, (*shape, *spaces.obs["pixels"]), np.uint8)}
    if "state" in spaces.obs:
        obs["state"] = rng.normal(size=(*shape, *spaces.obs["state"])).astype(np.float32)
    batch = Batch(
        obs=obs,
        action=rng.uniform(-1, 1, (*shape, spaces.action_size)).astype(np.float32),
        reward=rng.random(shape, np.float32),
        first=rng.random(shape) < 0.1,
        policy_state=LatentState(
            deter=np.zeros((config.batch_size, config.deter_size), np.float32),
            stoch=np.zeros((config.batch_size, config.stoch_size), np.float32),
        ),
    )
    return batch, jax.random.split(KEY, config.batch_size)


def concatenate_leaves(tree):
    """Returns all values of `tree` as one NumPy vector."""
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(jax.device_get(tree))])


def compute_relative_error(actual, expected):
    """Returns the norm of the difference of two pytrees, relative to the norm of `expected`."""
    actual, expected = concatenate_leaves(actual), concatenate_leaves(expected)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@stub_nvrtc()
def lower_loop_for_cuda(config, backend):
    """Returns the StableHLO text of the training loop. `jax.export` needs no GPU."""
    loop = TrainingLoop(config, load_env(config, backend), make_mesh(config, backend), backend)
    inputs = loop.get_abstract_inputs()
    assert all(leaf.size for leaf in jax.tree.leaves(inputs))  # jax 0.11 crashes on empty ones.
    # The physics kernel's custom call is not among those that `jax.export` guarantees as stable.
    disabled_checks = [jax.export.DisabledSafetyCheck.custom_call(CUSTOM_CALL_TARGET)]
    export = jax.export.export(loop.run_chunk, platforms=["cuda"], disabled_checks=disabled_checks)
    return export(*inputs).mlir_module()
