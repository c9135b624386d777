"""Property test: a step of a random model, and all that a task reads of it, equals MuJoCo's."""

import dataclasses

import jax
import mujoco
import numpy as np
import pytest

import mjx_catpol
from mjx_catpol.backend import CPU_BACKEND
from mjx_catpol.envs.env import EnvState
from mjx_catpol.envs.task import Motion, Task
from mjx_catpol.physics.collision.colliders import get_collider
from mjx_catpol.physics.collision.contacts import MAX_CONTACTS
from mjx_catpol.physics.data_fields import SUPPORTED_FIELDS
from tests.helpers.physics import HOST_KERNEL_BACKEND, HOST_SWEEP_BACKEND
from tests.helpers.random_models import MODEL_KINDS, generate_model, randomize_state

STATE_COUNT = 128
START_STEP = 7
QUICK_SEEDS = (0, 1, 2, 35)  # The last has actuator sensors with actuation disabled.
MAX_SPEED = 100  # Above it, the step is unstable and amplifies rounding errors.
# On |actual - expected| / (1 + the largest |expected| of the field), in float64.
ERROR_LIMIT = 1e-6
CCD_ERROR_LIMIT = 1e-3  # in a state with a contact that MuJoCo finds iteratively
UNCOMPACTED_BACKEND = dataclasses.replace(CPU_BACKEND, contact_block_size=64)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    """MuJoCo appends its warnings to a file in the working directory."""
    monkeypatch.chdir(tmp_path)


def sample_transitions(model, seed):
    """Returns states, actions, MuJoCo's fields after a step as in dm_control, and error limits."""
    rng, data, transitions = np.random.default_rng(seed), mujoco.MjData(model), []
    low, high = model.actuator_ctrlrange.T
    while len(transitions) < STATE_COUNT:
        randomize_state(rng, model, data)
        action = rng.uniform(-1, 1, model.nu)
        data.ctrl[:], data.time = (
            low + (action + 1) / 2 * (high - low),
            START_STEP * model.opt.timestep,
        )
        motion = Motion(data.qpos, data.qvel, data.act, data.qacc_warmstart, edits=np.zeros(0))
        state = EnvState.from_motion(jax.tree.map(np.array, motion), None, np.int32(START_STEP))
        mujoco.mj_forward(model, data)
        contact_geoms = data.contact.geom.tolist()
        mujoco.mj_step(model, data)
        contact_geoms += data.contact.geom.tolist()  # those of the last stage of RK4
        uses_ccd = any(get_collider(model, *geoms).uses_ccd for geoms in contact_geoms)
        is_stable = np.abs(data.qvel).max() < MAX_SPEED and not data.warning.number.any()
        if is_stable and data.ncon <= MAX_CONTACTS:
            mujoco.mj_step1(model, data)
            fields = {name: np.ravel(getattr(data, name)).copy() for name in SUPPORTED_FIELDS}
            transitions.append(
                (state, action, fields, CCD_ERROR_LIMIT if uses_ccd else ERROR_LIMIT)
            )
    return jax.tree.map(lambda *leaves: np.array(leaves), *transitions)


def compute_errors(model, seed, backend):
    """Returns each field's error, relative to its limit, [STATE_COUNT, size]."""
    states, actions, expected, limits = sample_transitions(model, seed)
    task = Task(
        model=model,
        reset=lambda physics, key: physics.at_rest(),
        observe=lambda view: [getattr(view.data, name) for name in expected],
        reward=lambda view: 0.0,
    )
    with jax.enable_x64():
        env = mjx_catpol.load(task, obs="state", action_repeat=1, backend=backend)
        states = states.replace(observation=np.zeros((STATE_COUNT, env.state_size)))
        next_states, _ = jax.jit(jax.vmap(env.advance_state))(states, actions)
    sizes = [values.shape[1] for values in expected.values()]
    actual = np.split(np.asarray(next_states.observation), np.cumsum(sizes)[:-1], 1)
    return {
        name: np.abs(values - expected[name])
        / (1 + np.abs(expected[name]).max(1, keepdims=True, initial=0))
        / limits[:, None]
        for name, values in zip(expected, actual, strict=True)
    }


def make_case(seed, marks=()):
    kind = MODEL_KINDS[seed % len(MODEL_KINDS)]
    backend = UNCOMPACTED_BACKEND if seed % 2 else CPU_BACKEND
    return pytest.param(seed, kind, backend, marks=marks, id=f"{kind}-{seed}")


@pytest.mark.parametrize(
    ("seed", "kind", "backend"),
    [make_case(seed, () if seed in QUICK_SEEDS else pytest.mark.slow) for seed in range(60)],
)
def test_step_matches_mujoco_for_random_model(seed, kind, backend):
    assert_step_matches_mujoco(seed, kind, backend)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:the .* kernel is replaced")
@pytest.mark.parametrize("seed", range(12))
def test_kernel_matches_mujoco_for_random_model(seed):
    backend = HOST_KERNEL_BACKEND if seed % 4 == 3 else HOST_SWEEP_BACKEND
    assert_step_matches_mujoco(seed, MODEL_KINDS[seed % len(MODEL_KINDS)], backend)


def assert_step_matches_mujoco(seed, kind, backend):
    errors = compute_errors(generate_model(seed, kind), seed, backend)
    jax.clear_caches()
    assert {name: x.max() for name, x in errors.items() if not (x < 1).all()} == {}
