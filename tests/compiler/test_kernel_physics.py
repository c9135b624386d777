"""The physics kernel of each domain agrees with MuJoCo."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mjx_catpol
from mjx_catpol.backend import CPU_BACKEND, make_accelerator_backend
from mjx_catpol.envs.names import SUITE, TASKS
from mjx_catpol.envs.registry import make_task
from mjx_catpol.eval.dm_control_env import DmControlEnv
from mjx_catpol.parity.check import check_parity
from mjx_catpol.parity.limits import get_limits
from mjx_catpol.parity.port import load_port
from mjx_catpol.parity.reference import record_transitions
from mjx_catpol.parity.sample_counts import QUICK_COUNTS
from mjx_catpol.parity.steps import compare_steps
from mjx_catpol.physics.collision.contacts import MAX_CONTACTS
from mjx_catpol.physics.engine import Physics
from tests.helpers.parity import get_failures
from tests.helpers.physics import (
    CUDA_BACKEND,
    HOST_KERNEL_BACKEND,
    compute_step_errors,
    make_model,
    randomize_walker_qpos,
)

pytestmark = pytest.mark.filterwarnings("error:the .* kernel is replaced")

TASK_BY_DOMAIN = {domain: task for task, (domain, _) in SUITE.items()}


@pytest.fixture
def backend(target):
    return dataclasses.replace(CUDA_BACKEND, kernel_target=target)


@pytest.mark.parametrize("contact_block_size", [64, 2], ids=["own_slots", "sweep"])
def test_kernel_matches_mujoco_for_walker_in_contact(contact_block_size, backend, kernels):
    model = make_task("walker_walk").model
    backend = dataclasses.replace(backend, contact_block_size=contact_block_size)
    assert compute_step_errors(model, randomize_walker_qpos, backend=backend).max() < 1e-6
    assert kernels


@pytest.mark.parametrize("task", TASK_BY_DOMAIN.values())
def test_kernel_matches_dm_control_for_each_domain(task, backend, kernels):
    port = load_port(task, backend=backend)
    reference_env = DmControlEnv(task, 0, obs="state", action_repeat=1)
    rng = np.random.default_rng(0).spawn(1)[0]  # That of `check_parity`, which the limits are for.
    transitions = record_transitions(port.env, reference_env, QUICK_COUNTS, rng, render=False)
    assert not get_failures(compare_steps(port, transitions, get_limits(task, quick=True, seed=0)))
    assert len(kernels) == 1


def test_rejection_sampling_is_one_kernel_and_matches_xla(backend, kernels):
    task, keys = make_task("ball_in_cup_catch"), jax.random.split(jax.random.key(0), 256)

    def sample_states(backend):
        reset = functools.partial(task.reset, Physics(task.model, backend=backend))
        return jax.jit(jax.vmap(reset))(keys)

    actual, expected = sample_states(backend), sample_states(make_accelerator_backend())
    chex.assert_trees_all_close(actual, expected, atol=1e-6)
    assert [kernel.name for kernel in kernels] == ["reset"]


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("task", TASKS)
def test_kernels_pass_the_parity_check_for_each_task(task, backend, kernels):
    assert not get_failures(
        check_parity(load_port(task, backend=backend), quick=True, pixels=False)
    )
    assert kernels


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "qpos_range", "min_contact_count"),
    [
        ("acrobot_swingup", 3, 0),
        ("ball_in_cup_catch", 0.25, 1),
        ("cartpole_swingup", 2, 0),
        ("cheetah_run", 0.5, 1),
        ("finger_spin", 2, 1),
        ("fish_swim", 0.6, 0),
        ("hopper_hop", 0.5, 1),
        ("pendulum_swingup", 3, 0),
        ("point_mass_easy", 0.3, 0),
        ("reacher_easy", 3, 0),
        ("swimmer_swimmer6", 1.2, 0),
    ],
)
def test_kernel_matches_mujoco_for_each_domain(
    task, qpos_range, min_contact_count, backend, kernels
):
    def randomize_qpos(rng, data):
        data.qpos[:] += rng.uniform(-qpos_range, qpos_range, len(data.qpos))

    errors = compute_step_errors(
        make_task(task).model,
        randomize_qpos,
        backend=backend,
        is_accepted=lambda data: data.ncon >= min_contact_count,
    )
    assert errors.max() < 1e-6
    assert kernels


def test_kernel_matches_cpu_for_a_whole_action(backend, kernels):
    keys = np.arange(16, dtype=np.uint32).reshape(8, 2)
    actions = np.linspace(-1, 1, 8, dtype=np.float32)[:, None]

    def reset_and_step(backend):
        env = mjx_catpol.load("cartpole_swingup", "state", action_repeat=5, backend=backend)
        return jax.jit(jax.vmap(lambda key, action: env.step(env.reset(key), action)))(
            keys, actions
        )

    actual, expected = reset_and_step(backend), reset_and_step(CPU_BACKEND)
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-5)
    assert len(kernels) == 2  # The first observation, and the action.


def step_pendulum(backend, reward, qvel):
    task = dataclasses.replace(make_task("pendulum_swingup"), reward=reward)
    env = mjx_catpol.load(task, "state", action_repeat=1, backend=backend)
    state = jax.tree.map(jnp.zeros_like, jax.eval_shape(env.init_state, jax.random.key(0)))
    return env.advance_state(state.replace(qvel=jnp.array([qvel])), jnp.zeros(1))


@pytest.mark.parametrize("backend", [CPU_BACKEND, HOST_KERNEL_BACKEND], ids=["tape", "kernel"])
def test_nan_reaches_a_task_and_survives_its_zeros(backend):
    def compute_reward(view):
        return jnp.where(view.qvel[0] <= np.inf, 1.0, 0 * view.qvel[0])

    state, reward = step_pendulum(backend, compute_reward, qvel=np.nan)
    assert np.isnan([*state.qpos, *state.qvel, reward]).all()


def test_task_without_a_kernel_warns_with_the_cause():
    def compute_reward(view):
        return jnp.sort(jnp.append(view.qvel, 5.0))[1]

    with pytest.warns(RuntimeWarning, match=r"much slower: .*'sort'.*\(.*compute_reward\)"):
        _, reward = step_pendulum(HOST_KERNEL_BACKEND, compute_reward, qvel=1.0)
    assert reward == 5


def test_sweep_reports_too_many_contacts_as_nan(backend):
    spheres = "".join(f'<geom size=".1" pos="{i} 0 {i * 1e-3}"/>' for i in range(MAX_CONTACTS + 1))
    model = make_model(f'<body><joint type="slide"/>{spheres}</body>')
    physics = Physics(model, backend=dataclasses.replace(backend, contact_block_size=2))

    def step_at_height(height):
        motion = physics.at_rest().replace(qpos=jnp.array([0, height]))
        return physics.step(motion, jnp.zeros(1), 1).qvel[1]

    last_height = 0.1 - MAX_CONTACTS * 1e-3  # At this height, the last sphere touches the plane.
    qvel = jax.jit(jax.vmap(step_at_height))(last_height + jnp.array([5e-4, -5e-4]))
    assert np.isnan(qvel).tolist() == [False, True]
