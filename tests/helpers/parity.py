"""The checks that hold every task to dm_control, shared by the files that split the tasks."""

import dataclasses
import gc
import os

import jax
import mujoco
import numpy as np
import pytest

from mjx_catpol.envs.env import EnvState
from mjx_catpol.envs.names import SUITE
from mjx_catpol.eval.dm_control_env import DmControlEnv, has_opengl
from mjx_catpol.numerics.batching import stack_trees
from mjx_catpol.parity.check import check_parity
from mjx_catpol.parity.port import load_port
from mjx_catpol.parity.sample_counts import QUICK_COUNTS

# One test file for each group. The groups take similar times, so that pytest's workers balance.
DOMAIN_GROUPS = {
    "fixed_base": (
        "acrobot",
        "ball_in_cup",
        "cartpole",
        "finger",
        "manipulator",
        "pendulum",
        "point_mass",
        "reacher",
    ),
    "planar": ("cheetah", "hopper", "swimmer", "walker"),
    "spatial": ("fish", "humanoid", "quadruped"),
}
_EXPENSIVE_RESET_DOMAINS = ("cheetah", "humanoid", "quadruped")
_CANDIDATE_COUNT = 4000
_CANDIDATES_PER_RESET = 10


def make_port_fixture(group):
    """Returns a module-scoped fixture that is parametrized over the ports of a group's tasks.

    The physics step is compiled with LLVM's optimizations, as for users. Rendering and most resets
    run too briefly to repay them.
    """
    names = [name for name, (domain, _) in SUITE.items() if domain in DOMAIN_GROUPS[group]]
    previous = None

    @pytest.fixture(scope="module", params=names)
    def port(request):
        nonlocal previous
        name, (domain, _) = request.param, SUITE[request.param]
        if previous and SUITE[previous.name][0] != domain:
            previous = None
            jax.clear_caches()  # Each domain's programs take hundreds of megabytes.
            gc.collect()
        port = load_port(name, previous=previous)
        previous = None if name == names[-1] else port
        if domain in _EXPENSIVE_RESET_DOMAINS:
            port = dataclasses.replace(port, init_states=_enable_optimizations(port.init_states))
        return dataclasses.replace(port, advance_states=_enable_optimizations(port.advance_states))

    return port


def _enable_optimizations(function):
    def call_optimized(*args):
        was_disabled = jax.config.values["jax_disable_most_optimizations"]
        jax.config.update("jax_disable_most_optimizations", False)
        try:
            return function(*args)
        finally:
            jax.config.update("jax_disable_most_optimizations", was_disabled)

    return call_optimized


def get_failures(metrics):
    return {metric.name: metric for metric in metrics if not metric.passed}


def assert_quick_parity(port):
    pixels = has_opengl() or bool(os.environ.get("CI"))
    failures = get_failures(check_parity(port, quick=True, pixels=pixels))
    assert not failures, failures


def assert_rewards_match_over_their_range(port):
    """Compares rewards that random actions seldom earn, through the quick check's program.

    The port takes one step from perturbed states, half of them chosen for a high reward. dm_control
    then computes the reward of the state that the port has reached, so that the comparison does not
    depend on how either simulator resolves a deep penetration.
    """
    reference_env = DmControlEnv(port.name, 0, obs="state")
    rng, batch_size = np.random.default_rng(0), QUICK_COUNTS.batch_size
    candidate_rewards, candidates = _sample_perturbed_states(port.env, reference_env, rng)
    indices = np.r_[np.argsort(-candidate_rewards)[: batch_size // 2], : batch_size // 2]
    states = jax.tree.map(lambda leaf: leaf[indices], candidates)
    actions = rng.uniform(-1, 1, (batch_size, port.env.action_size))
    next_states, rewards = jax.device_get(port.advance_states(states, actions))

    # A step from a state with too many contacts, or with a high velocity in a fluid, diverges.
    valid_indices = np.flatnonzero((np.abs(next_states.qvel) < 1e3).all(1))
    assert len(valid_indices) >= 200, len(valid_indices)
    model, data = reference_env.physics.model.ptr, reference_env.physics.data.ptr
    expected = []
    for index in valid_indices:
        data.qpos, data.qvel = next_states.qpos[index], next_states.qvel[index]
        data.ctrl = reference_env.compute_ctrl(actions[index])
        if next_states.edits is not None:
            edits = port.env.physics.edits.unpack_rows(next_states.edits[index])
            for (field, row), value in edits.items():
                getattr(model, field)[row] = value
        expected.append(_compute_reference_reward(reference_env))
    assert max(expected) > 0.5 > min(expected), (max(expected), min(expected))
    np.testing.assert_allclose(rewards[valid_indices], expected, atol=1e-4)


def _sample_perturbed_states(env, reference_env, rng):
    """Returns rewards and states, with noise of many scales around initial states and `qpos0`."""
    model, data = reference_env.physics.model.ptr, reference_env.physics.data.ptr
    samples = []
    for index in range(_CANDIDATE_COUNT):
        if index % _CANDIDATES_PER_RESET == 0:
            observation = reference_env.reset()["state"]
            initial_qpos = data.qpos.copy()
        center = initial_qpos if index % 2 else model.qpos0
        data.qpos = center + rng.normal(size=model.nq) * 10 ** rng.uniform(-3, 0.3)
        data.qvel = rng.normal(size=model.nv) * 10 ** rng.uniform(-1, 1.3)
        mujoco.mj_normalizeQuat(model, data.qpos)
        state = EnvState.from_motion(env.read_motion(reference_env.physics), observation, 0)
        samples.append((_compute_reference_reward(reference_env), state))
    return stack_trees(samples)


def _compute_reference_reward(reference_env):
    physics = reference_env.physics
    mujoco.mj_step1(physics.model.ptr, physics.data.ptr)
    return reference_env.env.task.get_reward(physics)
