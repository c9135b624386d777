"""`ControlEnv`: the brax interface, action repeat and argument checks."""

import dataclasses
import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mjx_catpol
from mjx_catpol import UserError
from mjx_catpol.backend import make_accelerator_backend
from mjx_catpol.backend.libraries import Env
from mjx_catpol.envs.registry import make_task
from mjx_catpol.eval.dm_control_env import DmControlEnv
from mjx_catpol.physics.state import StepContext

PROJECT_ROOT = Path(__file__).parents[2]
TIMEOUT_SECONDS = 240
KEY = np.zeros(2, np.uint32)


@functools.cache
def load_env(name="cartpole_swingup", obs="state", action_repeat=2):
    return mjx_catpol.load(name, obs, action_repeat)


def run_python(code, **variables):
    """Returns the standard output of `code`. A variable that is None is unset."""
    environment = {k: v for k, v in (os.environ | variables).items() if v is not None}
    process = subprocess.run(
        [sys.executable, "-c", code],
        cwd=PROJECT_ROOT,
        env=environment,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_env_implements_brax_interface():
    env = load_env(obs="pixels", action_repeat=2)
    assert isinstance(env, Env)
    assert env.observation_size == {"pixels": (64, 64, 3), "state": (5,)}
    step = jax.jit(env.step)
    state = step(step(env.reset(KEY), jnp.ones(1)), jnp.ones(1))
    assert step._cache_size() == 1
    assert (state.obs["pixels"].shape, state.obs["pixels"].dtype) == ((64, 64, 3), jnp.uint8)
    assert state.obs["state"].shape == (5,)
    assert state.pipeline_state.steps == 4
    assert not state.done


def test_observe_returns_only_pixels_for_pixel_observations():
    env = load_env(obs="pixels", action_repeat=2)
    assert list(jax.eval_shape(env.observe, jnp.zeros(env.record_size))) == ["pixels"]


def test_observe_rejects_a_record_of_the_wrong_size():
    with pytest.raises(AssertionError, match="shape"):
        load_env().observe(np.zeros(7))


def test_state_has_no_empty_array():
    """`shard_map` in jax 0.11 crashes on one."""
    state = jax.eval_shape(load_env().reset, KEY)
    assert all(leaf.size for leaf in jax.tree.leaves(state))


def test_reset_rejects_an_empty_observation():
    task = dataclasses.replace(make_task("pendulum_swingup"), observe=lambda view: [view.act])
    with pytest.raises(UserError, match="observe"):
        mjx_catpol.load(task, "state").reset(KEY)


def test_nested_vmap_equals_a_single_environment():
    env = load_env("reacher_easy", action_repeat=1)
    keys = jax.random.split(jax.random.key(0), (2, 3))
    actions = np.random.default_rng(1).uniform(-1, 1, (2, 3, 2))

    def reset_and_step(key, action):
        return env.step(env.reset(key), action).obs["state"]

    actual = jax.jit(jax.vmap(jax.vmap(reset_and_step)))(keys, actions)
    expected = jax.jit(reset_and_step)(keys[1, 2], actions[1, 2])
    np.testing.assert_allclose(actual[1, 2], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "observation_limit", "reward_limit"),
    [("cartpole_swingup", 3.5e-6, 1.5e-6), ("cartpole_balance", 1.2e-5, 3.5e-6)],
)
def test_step_matches_dm_control_over_an_episode(name, observation_limit, reward_limit):
    """The limits are about five times the largest absolute error measured."""
    env, reference_env = load_env(name), DmControlEnv(name, 0, obs="state", action_repeat=2)
    step = jax.jit(env.step)
    reference_env.reset()
    observation_errors, reward_errors = [], []
    for action in np.random.default_rng(0).uniform(-1, 1, (500, 1)):
        state = jax.device_get(step(env.from_dm_control(reference_env.physics), action))
        observations, reward, done = reference_env.step(action)
        observation_errors.append(np.abs(state.obs["state"] - observations["state"]))
        reward_errors.append(abs(float(state.reward) - reward))
        assert state.done == state.info["truncation"] == state.info["time_out"] == done
    assert done
    assert np.max(observation_errors) < observation_limit
    assert np.max(reward_errors) < reward_limit


def test_step_returns_reward_and_frame_of_the_next_state():
    env = load_env(obs="both", action_repeat=1)
    state = env.reset(KEY)
    before = state.pipeline_state.replace(qpos=jnp.array([0.0, 1.0]), qvel=jnp.array([5.0, 3.0]))
    next_state = env.step(state.replace(pipeline_state=before), jnp.zeros(1))
    after, pixels = next_state.pipeline_state, next_state.obs["pixels"]

    @jax.jit
    def compute_reward(motion):
        context = StepContext(jnp.zeros(1), jnp.zeros(1), time=jnp.zeros(()), loads=None)
        return env.task.reward(env.physics.make_view(motion, context))

    assert next_state.reward == pytest.approx(float(compute_reward(after.motion)), abs=1e-6)
    np.testing.assert_array_equal(pixels, env.render_scene(after.qpos))
    assert (pixels != env.render_scene(before.qpos)).any()


@pytest.mark.parametrize("name", ["finger_turn_easy", "fish_swim"])
def test_gpu_program_uses_only_float32_products(name):
    env = mjx_catpol.load(name, backend=make_accelerator_backend())
    program = jax.jit(jax.vmap(lambda key: env.step(env.reset(key), jnp.zeros(env.action_size))))
    traced = program.trace(jnp.zeros((8, 2), jnp.uint32))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products
    assert all("HIGHEST, HIGHEST" in line for line in products)
    assert not re.search("callback|cholesky|potrf|triangular_solve|bf16", text)


TWO_CORE_SCRIPT = """
import gc, os
gc.set_threshold(100_000)
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import jax, mjx_catpol
env = mjx_catpol.load("walker_walk", obs="state")
state = jax.jit(jax.vmap(env.reset))(jax.random.split(jax.random.key(0), 1024))
step = jax.jit(jax.vmap(env.step))
for _ in range(20):
    state = step(state, jax.numpy.ones((1024, 6)))
print(int(jax.numpy.isfinite(state.obs["state"]).all(1).sum()))
"""


@pytest.mark.optimized
def test_1024_walkers_step_on_two_cores_without_other_output():
    assert run_python(TWO_CORE_SCRIPT) == "1024\n"


NO_OPENGL_SCRIPT = """
import gc, sys
gc.set_threshold(100_000)
sys.modules["OpenGL"] = sys.modules["glfw"] = None
import jax, mjx_catpol, numpy
state = mjx_catpol.load("pendulum_swingup").reset(jax.random.key(0))
print(numpy.asarray(state.obs["pixels"]).std() > 0)
"""


@pytest.mark.parametrize("opengl_backend", [None, "egl"])
def test_pixels_render_without_opengl(opengl_backend):
    assert run_python(NO_OPENGL_SCRIPT, MUJOCO_GL=opengl_backend) == "True\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"task": "walker_wlak"}, "nearest: walker_walk"),
        ({"task": "absent.py"}, "no task file"),
        ({"obs": "depth"}, "obs must be"),
        ({"action_repeat": 0}, "action_repeat"),
        ({"action_repeat": 1.5}, "action_repeat"),
        ({"image_size": 0}, "(?i)size|height"),
        ({"camera": "nose"}, "nose"),
    ],
)
def test_load_names_the_invalid_argument(arguments, message):
    with pytest.raises(UserError, match=message):
        mjx_catpol.load(**{"task": "cartpole_swingup"} | arguments)


def test_step_rejects_an_action_of_the_wrong_shape():
    env = load_env()
    with pytest.raises(UserError, match=r"shape \(1,\)"):
        jax.eval_shape(lambda key: env.step(env.reset(key), jnp.zeros(2)), KEY)


def test_from_dm_control_rejects_another_task():
    with pytest.raises(UserError, match="another task"):
        load_env().from_dm_control(DmControlEnv("walker_walk", 0, obs="state").physics)
