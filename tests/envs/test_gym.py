"""The Gymnasium environments."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest

from mjx_catpol import UserError
from mjx_catpol.envs.registry import make_task

gymnasium = pytest.importorskip("gymnasium")

from gymnasium.utils.env_checker import check_env  # noqa: E402

from mjx_catpol.envs.gym import GymEnv, GymVectorEnv  # noqa: E402

SHORT_TASK = dataclasses.replace(make_task("reacher_easy"), episode_length=6)


@pytest.fixture(scope="module")
def vector_env():
    return GymVectorEnv(SHORT_TASK, 3, obs="state")


@pytest.fixture(scope="module")
def single_env():
    return GymEnv(SHORT_TASK, obs="state")


@pytest.mark.filterwarnings("ignore:.*Box observation space m")  # The state has no bounds.
@pytest.mark.parametrize("obs", ["pixels", pytest.param("both", marks=pytest.mark.slow)])
def test_env_passes_gymnasium_checker(obs):
    env = gymnasium.make("mjx_catpol/pendulum_swingup-v0", obs=obs, render_mode="rgb_array")
    check_env(env.unwrapped, skip_render_check=obs == "both", skip_close_check=True)
    assert env.reset(seed=0)[0] in env.observation_space


def test_make_vec_returns_the_device_batch():
    envs = gymnasium.make_vec("mjx_catpol/cartpole_swingup-v0", num_envs=5, obs="state")
    assert isinstance(envs, GymVectorEnv)
    assert envs.observation_space.shape == (5, 5)


def test_vector_env_equals_sync_vector_env(vector_env, single_env):
    results = [vector_env.reset(seed=10)[0]]
    actions = np.random.default_rng(0).uniform(-1, 1, (9, 3, 2))
    results += [vector_env.step(action) for action in actions]
    reference_env = gymnasium.vector.SyncVectorEnv([lambda: single_env])
    np.testing.assert_allclose(reference_env.reset(seed=12)[0][0], results[0][2], atol=1e-6)
    for action, result in zip(actions, results[1:], strict=True):
        for expected, actual in zip(reference_env.step(action[2:])[:4], result[:4], strict=True):
            np.testing.assert_allclose(actual[2], expected[0], atol=1e-5)
    assert [result[3][0] for result in results[1:]] == [False, False, True, False] * 2 + [False]
    assert not any(result[2].any() for result in results[1:])


def test_reset_applies_seeds_and_mask(vector_env):
    initial = vector_env.reset(seed=1)[0]
    assert (vector_env.reset()[0][:, :2] != initial[:, :2]).all()
    np.testing.assert_array_equal(vector_env.reset(seed=[1, 2, 3])[0], initial)
    masked = vector_env.reset(options={"reset_mask": np.array([False, True, False])})[0]
    assert (masked != initial).any(1).tolist() == [False, True, False]


def test_step_truncates_on_a_fault(vector_env):
    vector_env.reset(seed=0)
    observation, _, _, truncated, info = vector_env.step([[0, 0], [np.nan, 0], [0, 0]])
    assert truncated.tolist() == info["fault"].tolist() == [False, True, False]
    assert np.isfinite(observation).all()


def test_step_repeats_the_last_observation_on_a_fault(vector_env):
    actions = np.full((3, 2), 0.5)
    vector_env.reset(seed=0)
    second_initial = vector_env.reset()[0]
    vector_env.reset(seed=0)
    previous = vector_env.step(actions)[0]
    observation, reward, *_ = vector_env.step([[0, 0], [np.nan, 0], [0, 0]])
    np.testing.assert_array_equal(observation[1], previous[1])
    assert reward[1] == 0
    observation, _, _, truncated, info = vector_env.step(actions)
    np.testing.assert_allclose(observation[1], second_initial[1], atol=1e-6)
    assert truncated.tolist() == [True, False, True]
    assert not info


def test_make_vec_truncates_at_max_episode_steps():
    envs = gymnasium.make_vec(
        "mjx_catpol/pendulum_swingup-v0", num_envs=2, obs="state", max_episode_steps=3
    )
    envs.reset(seed=0)
    truncated = [envs.step(np.zeros((2, 1)))[3].tolist() for _ in range(7)]
    assert truncated == [[index in (2, 6)] * 2 for index in range(7)]


@pytest.mark.parametrize(
    "arguments", [{"max_episode_steps": 0}, {"max_episode_steps": 2.5}, {"num_envs": 1.5}], ids=str
)
def test_vector_env_names_the_invalid_argument(arguments):
    with pytest.raises(UserError, match=f"{next(iter(arguments))} must be a positive integer"):
        GymVectorEnv(SHORT_TASK, **arguments)


def test_pickled_env_continues_the_episode_and_the_random_sequence():
    env = gymnasium.make("mjx_catpol/pendulum_swingup-v0", obs="state", action_repeat=3)
    env.reset(seed=4)
    env.step(np.ones(1))
    clone = pickle.loads(pickle.dumps(env))
    np.testing.assert_equal(clone.step(np.ones(1)), env.step(np.ones(1)))
    np.testing.assert_equal(clone.reset(), env.reset())


def test_deep_copy_of_vector_env_is_independent(vector_env):
    actions = np.ones((3, 2))
    vector_env.reset(seed=0)
    clone = copy.deepcopy(vector_env)
    expected = [vector_env.step(actions) for _ in range(5)]
    np.testing.assert_equal([clone.step(actions) for _ in range(5)], expected)
    assert clone.env is vector_env.env


@pytest.mark.parametrize("fixture_name", ["single_env", "vector_env"])
def test_reset_follows_np_random(fixture_name, request):
    env, observations = request.getfixturevalue(fixture_name), []
    for seed in (0, 0, 1):
        env.np_random = np.random.default_rng(seed)
        observations.append(env.reset()[0])
    np.testing.assert_array_equal(observations[0], observations[1])
    assert (observations[0] != observations[2]).any()
    env._np_random = env._np_random_seed = None  # As before the first reset.
    unseeded = env.reset()[0]
    np.testing.assert_array_equal(env.reset(seed=env.np_random_seed)[0], unseeded)


def test_reset_rejects_indices_as_a_mask(vector_env):
    with pytest.raises(UserError, match="reset_mask must be a bool array"):
        vector_env.reset(options={"reset_mask": np.arange(3)})


def test_single_env_step_names_the_unbatched_shape(single_env):
    with pytest.raises(UserError, match=r"shape \(2,\), not \(3,\)"):
        single_env.step(np.zeros(3))


def test_step_rejects_actions_of_the_wrong_shape(vector_env):
    with pytest.raises(UserError, match=r"shape \(3, 2\)"):
        vector_env.step(np.zeros(2))


def test_step_requires_a_reset():
    with pytest.raises(gymnasium.error.ResetNeeded):
        GymEnv(SHORT_TASK, obs="state").step(np.zeros(2))
