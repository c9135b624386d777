"""Batches of episodes: lengths, returns, staggering and faults."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mjx_catpol
from mjx_catpol.envs import episodes
from mjx_catpol.envs.registry import make_task


class ScalarState(NamedTuple):
    value: jax.Array
    steps: jax.Array


class FaultInjectionEnv:
    """A positive `action[0]` makes the state NaN, and a positive `action[1]` the reward."""

    action_repeat, episode_length, agent_steps = 1, 10, 10

    def init_state(self, key):
        return ScalarState(jax.random.uniform(key), jnp.int32(0))

    def advance_state(self, state, action):
        increment, reward = jnp.where(action > 0, jnp.nan, 1.0)
        return ScalarState(state.value + increment, state.steps + 1), reward

    def record(self, state):
        return state.value[None]


def collect_rows(env, count, tick_count, stagger):
    """Returns the rows [tick_count, count] under a constant action."""

    def run_tick(state, _):
        return episodes.tick(env, state, jnp.full((count, env.action_size), 0.3))

    @jax.jit
    def run_ticks(key):
        state = episodes.begin(env, key, count, stagger)
        return jax.lax.scan(run_tick, state, length=tick_count)[1]

    return jax.device_get(run_ticks(jax.random.key(0)))


@pytest.fixture(scope="module")
def unrepeated_rows():
    env = mjx_catpol.load("cartpole_swingup", "state", action_repeat=1)
    return collect_rows(env, count=2, tick_count=3 * 1001, stagger=False)


@pytest.mark.parametrize("action_repeat", [2, 3])
def test_tick_preserves_length_and_return_under_action_repeat(action_repeat, unrepeated_rows):
    env = mjx_catpol.load("cartpole_swingup", "state", action_repeat)
    period = -(-1000 // action_repeat) + 1
    rows = collect_rows(env, count=2, tick_count=3 * period, stagger=False)
    rows = jax.tree.map(lambda leaf: leaf.reshape(3, period, *leaf.shape[1:]), rows)
    assert (rows.steps.sum(1) == 1000).all()
    for flag, index in ((rows.first, 0), (rows.last, -1), (rows.scored, -1)):
        assert flag[:, index].all()
        assert flag.sum() == 3 * 2
    np.testing.assert_allclose(rows.reward.sum(1), rows.score[:, -1], rtol=1e-5)
    expected = jax.tree.map(lambda leaf: leaf[unrepeated_rows.last], unrepeated_rows)
    np.testing.assert_allclose(rows.score[:, -1].ravel(), expected.score, rtol=1e-3)
    # The last frame is emitted, and the next row has no action or reward of that episode.
    np.testing.assert_allclose(rows.record[:, -1].reshape(6, 5), expected.record, atol=1e-2)
    assert not rows.action[:, 0].any()
    assert not rows.reward[:, 0].any()


def test_tick_samples_new_initial_states_and_staggers_first_episodes():
    task = dataclasses.replace(
        make_task("reacher_easy"), episode_length=40, reward=lambda view: 0.25
    )
    env = mjx_catpol.load(task, "pixels", action_repeat=2)
    rows = collect_rows(env, count=64, tick_count=100, stagger=True)
    initial_records = rows.record[rows.first]
    assert len(initial_records) > 4 * 64
    for columns in (slice(0, 2), slice(2, 4)):  # The joint angles, then the target's position.
        assert len(np.unique(initial_records[:, columns], axis=0)) == len(initial_records)
    first_lengths, env_indices = rows.last.argmax(0), np.arange(64)
    assert set(first_lengths) == set(range(1, 21))
    np.testing.assert_array_equal(rows.scored[first_lengths, env_indices], first_lengths == 20)
    np.testing.assert_array_equal(rows.score[first_lengths, env_indices], 0.25 * 2 * first_lengths)
    assert set(rows.score[rows.scored]) == {0.25 * 40}
    assert rows.scored.sum() == rows.last.sum() - (first_lengths < 20).sum()


def test_tick_restarts_only_the_environments_with_a_fault():
    env = mjx_catpol.load("walker_walk", "state", action_repeat=1)
    tick, actions = jax.jit(functools.partial(episodes.tick, env)), np.zeros((4, 6), np.float32)
    state, _ = tick(episodes.begin(env, jax.random.key(0), 4, stagger=False), actions)
    _, expected_row = jax.device_get(tick(state, actions))
    state = jax.tree.map(np.array, state)
    state.env_state.qvel[1, 4] = np.nan
    actions[2, 0] = np.nan
    next_state, row = jax.device_get(tick(state, actions))
    assert row.fault.tolist() == row.first.tolist() == [False, True, True, False]
    assert row.action_fault.tolist() == [False, False, True, False]
    assert not row.reward_fault.any()
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((next_state, row)))
    np.testing.assert_array_equal(row.record[::3], expected_row.record[::3])


@pytest.mark.parametrize("restart_on_fault", [True, False])
def test_tick_reports_the_cause_of_each_fault(restart_on_fault):
    env = FaultInjectionEnv()
    tick = jax.jit(functools.partial(episodes.tick, env, restart_on_fault=restart_on_fault))
    state = episodes.begin(env, jax.random.key(0), 5, stagger=False)
    # Valid, NaN state and reward, NaN reward, infinite action, large action.
    actions = np.array([[0, 0], [1, 1], [0, 1], [-np.inf, 0], [-1e12, 0]], np.float32)
    state, row = tick(state, actions)
    assert not (row.fault | row.reward_fault | row.action_fault).any()  # A reset ignores actions.
    state, previous_row = tick(state, np.zeros_like(actions))
    _, row = jax.device_get(tick(state, actions))
    assert row.fault.tolist() == [False, True, True, True, False]
    assert row.reward_fault.tolist() == [False, False, True, False, False]
    assert row.action_fault.tolist() == [False, False, False, True, False]
    assert row.reward.tolist() == [1, 0, 0, 0, 1]
    np.testing.assert_array_equal(row.first, row.fault & restart_on_fault)
    np.testing.assert_array_equal(row.last, row.fault & (not restart_on_fault))
    if not restart_on_fault:
        np.testing.assert_array_equal(row.record[1:4], previous_row.record[1:4])
        assert row.score.tolist() == [2, 1, 1, 1, 2]
