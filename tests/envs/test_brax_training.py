"""The wrappers for brax's trainers."""

import dataclasses
import functools
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from brax.envs.wrappers.training import EvalWrapper
from brax.training.agents.ars import train as ars
from brax.training.agents.es import train as es
from brax.training.agents.ppo import networks_vision
from brax.training.agents.ppo import train as ppo
from brax.training.agents.sac import train as sac

import mjx_catpol
from mjx_catpol import UserError
from mjx_catpol.backend.libraries import Wrapper
from mjx_catpol.envs.brax_training import wrap, wrap_flat
from mjx_catpol.envs.registry import make_task
from tests.helpers.runs import PROJECT_ROOT

# Three agent steps, each with a reward of 0.5.
SHORT_TASK = dataclasses.replace(
    make_task("pendulum_swingup"), episode_length=6, reward=lambda view: 0.25
)
KEYS = np.arange(4, dtype=np.uint32).reshape(2, 2)
ACTIONS = np.full((2, 1), 0.5, np.float32)


@functools.cache
def load_env(obs):
    return mjx_catpol.load(SHORT_TASK, obs, image_size=16)


@functools.cache
def get_jitted_functions():
    """Returns `reset` and `step` of the batch, as brax's evaluator wraps it."""
    env = EvalWrapper(wrap(load_env("state"), episode_length=3))
    return jax.jit(env.reset), jax.jit(env.step)


@pytest.fixture
def patch_jax(monkeypatch):
    example = runpy.run_path(str(PROJECT_ROOT / "examples/brax_ppo.py"))
    monkeypatch.setitem(vars(jax), "device_put_replicated", example["device_put_replicated"])


def test_wrap_returns_the_final_observation_at_the_time_limit():
    reset, step = get_jitted_functions()
    state = reset(KEYS)
    advance_states = jax.jit(jax.vmap(load_env("state").advance_state))
    expected = state.pipeline_state.env_state
    for is_last in (False, False, True):
        state, (expected, _) = step(state, ACTIONS), advance_states(expected, ACTIONS)
        final_observation = state.info["final_obs"]["state"]
        np.testing.assert_allclose(final_observation, expected.observation, atol=1e-6)
        assert np.array_equal(state.obs["state"], final_observation) != is_last
        for flag in (state.done, state.info["truncation"], state.info["time_out"]):
            assert flag.tolist() == [is_last] * 2
    assert state.pipeline_state.env_state.steps.tolist() == [0, 0]
    assert state.info["episode_metrics"]["sum_reward"].tolist() == [1.5, 1.5]


def test_wrap_reports_the_episode_that_a_fault_ends():
    reset, step = get_jitted_functions()
    previous = step(reset(KEYS), ACTIONS)
    state = step(previous, np.array([[0.5], [np.nan]], np.float32))
    assert state.done.tolist() == state.info["truncation"].tolist() == [0, 1]
    assert state.info["time_out"].tolist() == [0, 0]
    np.testing.assert_array_equal(state.info["final_obs"]["state"][1], previous.obs["state"][1])
    assert state.pipeline_state.env_state.steps.tolist() == [4, 0]
    metrics = {name: value.tolist() for name, value in state.info["episode_metrics"].items()}
    assert metrics == {"sum_reward": [1, 0.5], "length": [2, 2], "fault": [0, 1]}
    assert state.info["eval_metrics"].episode_metrics["fault"].tolist() == [0, 1]


def test_wrap_resets_each_environment_from_its_own_key():
    reset, _ = get_jitted_functions()
    np.testing.assert_array_equal(reset(KEYS[::-1]).obs["state"], reset(KEYS).obs["state"][::-1])


def test_wrap_provides_pixels_in_the_format_of_vision_networks():
    env = load_env("pixels")
    wrapped = wrap(env, episode_length=3)
    state = jax.jit(wrapped.reset)(KEYS)
    assert wrapped.observation_size == {"pixels/view_0": (16, 16, 3)}
    assert list(state.obs) == ["pixels/view_0"]  # With "state", brax's default network ignores it.
    expected = jax.vmap(env.render_scene)(state.pipeline_state.env_state.qpos)
    np.testing.assert_allclose(state.obs["pixels/view_0"], np.asarray(expected) / 255, atol=1e-6)
    policy = networks_vision.make_ppo_networks_vision(wrapped.observation_size, 1).policy_network
    logits = jax.eval_shape(lambda key: policy.apply(None, policy.init(key), state.obs), KEYS[0])
    assert logits.shape == (2, 2)


def test_wrap_flat_provides_the_state_vector():
    wrapped = wrap_flat(load_env("state"), episode_length=3)
    keys = jax.random.split(jax.random.key(0), 2)
    state = jax.eval_shape(lambda: wrapped.step(wrapped.reset(keys), jnp.zeros((2, 1))))
    assert wrapped.observation_size == 3
    assert state.obs.shape == state.info["final_obs"].shape == (2, 3)


def test_wrap_flat_rejects_pixels():
    with pytest.raises(UserError, match='obs="state"'):
        wrap_flat(load_env("pixels"), episode_length=3)


def test_wrap_rejects_a_wrapper_that_it_would_bypass():
    with pytest.raises(UserError, match="step of Wrapper would be ignored"):
        wrap(Wrapper(load_env("state")), episode_length=3)


def test_wrap_rejects_another_episode_length():
    with pytest.raises(UserError, match="episode_length=3"):
        wrap(load_env("state"), episode_length=1000)


VISION_PPO_OPTIONS = {
    "wrap_env_fn": wrap,
    "network_factory": networks_vision.make_ppo_networks_vision,
    "vision": True,
    "augment_pixels": True,
    "bootstrap_on_timeout": True,
    "num_envs": 2,
    "batch_size": 2,
    "num_minibatches": 1,
    "unroll_length": 4,
}


@pytest.mark.slow
@pytest.mark.usefixtures("patch_jax")
@pytest.mark.parametrize(
    ("trainer", "obs", "options"),
    [
        pytest.param(ppo, "pixels", VISION_PPO_OPTIONS, id="vision_ppo"),
        pytest.param(sac, "state", {"num_envs": 2, "batch_size": 2}, id="sac"),
        pytest.param(ars, "state", {"number_of_directions": 2, "top_directions": 1}, id="ars"),
        pytest.param(es, "state", {"population_size": 2}, id="es"),
    ],
)
def test_brax_trainer_trains_and_evaluates(trainer, obs, options):
    _, params, metrics = trainer.train(
        load_env(obs),
        episode_length=3,
        num_timesteps=8,
        num_eval_envs=2,
        normalize_observations=True,
        **{"wrap_env_fn": wrap_flat} | options,
    )
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params))
    assert (metrics["eval/episode_reward"], metrics["eval/episode_fault"]) == (1.5, 0)
