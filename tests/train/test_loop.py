"""Tests the fused loop, on an environment whose transitions have a closed form."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mjx_catpol.train.loop import WorkCounts
from mjx_catpol.train.replay import ReplayState
from tests.helpers.agents import concatenate_leaves
from tests.helpers.assertions import assert_trees_equal
from tests.helpers.toy_envs import EPISODE_LENGTH, DelayedRewardEnv, make_toy_loop, run_chunk

SEED = np.uint32(0)
REFERENCE_STEPS = 1500


@functools.cache
def get_coprime_loop():
    """Returns a loop whose environment count, repeat, update interval and length are coprime."""
    return make_toy_loop(
        batch_envs=7,
        action_repeat=3,
        train_every=11,
        batch_size=3,
        batch_length=5,
        replay_steps=21 * 400,
    )


@functools.cache
def get_single_env_loop():
    return make_toy_loop(batch_envs=1, train_every=4, prefill_steps=9, replay_steps=400)


@functools.cache
def run_reference_chunk(seed=SEED):
    """Returns, on the host, the result of `REFERENCE_STEPS` steps in one chunk."""
    loop = get_coprime_loop()
    return jax.device_get(run_chunk(loop, loop.init_state(seed), REFERENCE_STEPS))


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(*[st.integers(1, n) for n in (400, 9, 9)]), min_size=1, max_size=5))
def test_results_are_independent_of_chunk_boundaries(chunk_limits):
    loop, (expected_state, expected_counts) = get_coprime_loop(), run_reference_chunk()
    state, steps, updates = loop.init_state(SEED), 0, 0
    while steps < REFERENCE_STEPS or loop.is_update_due(jax.device_get(state.schedule)):
        for max_steps, max_ticks, max_updates in chunk_limits:
            step_limit = min(max_steps, REFERENCE_STEPS - steps)
            state, completed = run_chunk(loop, state, step_limit, max_ticks, max_updates)
            assert completed.ticks <= max_ticks
            assert completed.updates <= max_updates
            steps, updates = steps + completed.steps, updates + completed.updates
    assert (steps, updates) == (expected_counts.steps, expected_counts.updates)
    assert_trees_equal(state, expected_state)
    assert loop.run_chunk._cache_size() == 1


@pytest.mark.parametrize("get_loop", [get_coprime_loop, get_single_env_loop])
@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 350), st.integers(0, 2**32 - 1))
def test_step_and_update_counts_are_exact(get_loop, ticks, seed):
    loop = get_loop()
    config = loop.config
    state, completed = run_chunk(loop, loop.init_state(np.uint32(seed)), 10**6, ticks)
    episode_step = np.asarray(state.replay.rows.record)[:, :ticks, -1]
    steps_per_tick = np.maximum(np.diff(episode_step, prepend=0), 0).sum(0)
    assert (completed.ticks, completed.steps) == (ticks, steps_per_tick.sum())
    policy_steps = steps_per_tick[config.prefill_ticks :].sum()
    expected_updates = config.pretrain_updates + policy_steps // config.train_every
    assert completed.updates == (expected_updates if ticks >= config.prefill_ticks else 0)
    assert int(state.metrics.applied_count) == completed.updates


def test_sampled_records_actions_and_rewards_are_aligned():
    state, _ = run_reference_chunk()
    sample_indices = jax.jit(ReplayState.sample_indices, static_argnums=(2, 3))
    rows = state.replay.get_rows(
        jax.device_get(sample_indices(state.replay, jax.random.key(0), 500, 5))
    )
    target, action_history = rows.record[..., 0], rows.record[..., 1:-1]
    episode_step = rows.record[..., -1]
    np.testing.assert_array_equal(rows.first, episode_step == 0)
    # A record holds the action that led to it, and the previous record determines its reward.
    np.testing.assert_array_equal(rows.action[..., 0], action_history[..., 0])
    reward = np.diff(episode_step) * (1 - np.abs(action_history[..., -1] - target))[:, :-1]
    np.testing.assert_allclose(rows.reward[:, 1:], reward * ~rows.first[:, 1:], atol=1e-6)
    assert (episode_step == EPISODE_LENGTH).any()  # The last record of an episode is stored.
    assert rows.first[:, 1:].any()


def test_replay_stores_state_that_precedes_each_row_and_updates_refresh_it():
    loop = get_coprime_loop()
    state, _ = run_chunk(loop, loop.init_state(SEED), 500)
    state, _ = run_chunk(loop, state, 500, ticks=1, updates=0)
    before = jax.tree.map(np.array, state)
    stored = before.replay.rows.policy_state
    latest = jax.tree.map(lambda x: x[:, before.replay.head - 1], stored)
    assert_trees_equal(latest, before.collector.policy_state)
    state, completed = run_chunk(loop, state, 500, ticks=0, updates=1)
    is_changed = (np.asarray(state.replay.rows.policy_state.deter) != stored.deter).any(-1)
    assert completed.updates == 1
    assert is_changed.sum() == loop.config.batch_size * (loop.config.batch_length - 1)


def test_greedy_stride_selects_every_nth_environment():
    loop = get_coprime_loop()
    assert np.flatnonzero(loop.agent.select_greedy_envs(None, 20)).tolist() == [7, 15]


def test_logged_score_is_mean_of_complete_episodes():
    state, completed = run_reference_chunk()
    rows, agent_steps = state.replay.rows, get_coprime_loop().env.agent_steps
    episode_ends = np.argwhere(rows.record[:, : completed.ticks, -1] == EPISODE_LENGTH)
    scores = [rows.reward[env, end + 1 - agent_steps : end + 1].sum() for env, end in episode_ends]
    metrics = state.metrics.compute_summary()
    assert metrics["episode/count"] == len(scores) > 20
    assert metrics["episode/score"] == pytest.approx(np.mean(scores), rel=1e-5)


def test_actions_depend_on_seed():
    (state, _), (other_state, _) = run_reference_chunk(), run_reference_chunk(np.uint32(1))
    assert (state.replay.rows.action != other_state.replay.rows.action).any()


def test_nan_environment_restarts_and_state_stays_finite():
    loop = get_coprime_loop()
    state, _ = run_chunk(loop, loop.init_state(SEED), 500)
    episodes = state.collector.episodes
    env_index = int(np.argmin(np.asarray(episodes.needs_reset)))
    target = episodes.env_state.target.at[env_index].set(jnp.nan)
    episodes = episodes.replace(env_state=episodes.env_state.replace(target=target))
    state = state.replace(collector=state.collector.replace(episodes=episodes))
    state, _ = jax.device_get(run_chunk(loop, state, 1000))
    assert state.metrics.fault_count == 1
    assert state.metrics.skipped_count == 0
    assert state.schedule.consecutive_fault_count == 0
    assert np.isfinite(concatenate_leaves(state)).all()


class UnobservedInfinityEnv(DelayedRewardEnv):
    """Records infinity in the entry that `observe` omits, which would overflow any loss."""

    def record(self, state):
        return super().record(state).at[-1].set(jnp.inf)


@functools.cache
def compile_loop(replay_steps):
    loop = make_toy_loop(
        UnobservedInfinityEnv(),
        replay_steps=replay_steps,
        settle_updates=6000,
        greedy_stride=None,
        lr_decay_updates=None,
    )
    return loop, loop.run_chunk.lower(*loop.get_abstract_inputs()).compile()


def test_replay_is_updated_in_place():
    small, large = (compile_loop(steps)[1].memory_analysis() for steps in (10**6, 10**7))
    assert large.alias_size_in_bytes > 9 * small.alias_size_in_bytes > 9 * 29 * 10**6
    # The smallest replay array has one byte per step, so this bound excludes a copy of any.
    assert large.temp_size_in_bytes < 1.05 * small.temp_size_in_bytes < 10**6


def test_agent_receives_observations_but_not_records():
    loop, compiled_chunk = compile_loop(10**6)
    limits = WorkCounts(*np.int32([2000, 2000, 2000]))
    state, completed = jax.device_get(compiled_chunk(loop.init_state(SEED), limits))
    assert completed.updates > 10
    assert state.metrics.skipped_count == 0
    assert state.collector.last_transition.record[:, -1].min() > 1e38
    assert np.abs(concatenate_leaves(state.learner.weights)).max() < 1e6


def test_settle_updates_quarters_model_step_and_makes_one_environment_greedy():
    loop, compiled_chunk = compile_loop(10**6)
    limits = WorkCounts(*np.int32([500, 500, 500]))
    state, _ = jax.device_get(compiled_chunk(loop.init_state(SEED), limits))

    def resume_chunk(update_count, seed, ticks, updates):
        optimizers = dict(state.learner.optimizers)
        optimizers["critic"] = optax.tree.set(optimizers["critic"], count=np.int32(update_count))
        pending_step_count = np.int32(updates * loop.config.train_every)
        edited_state = state.replace(
            learner=state.learner.replace(optimizers=optimizers),
            schedule=state.schedule.replace(pending_step_count=pending_step_count),
            key=jax.random.PRNGKey(seed),
        )
        limits = WorkCounts(*np.int32([1, ticks, updates]))
        return jax.device_get(compiled_chunk(jax.tree.map(np.array, edited_state), limits)[0])

    def find_greedy_envs(update_count):
        transition, other_transition = (
            resume_chunk(update_count, seed, ticks=1, updates=0).collector.last_transition
            for seed in (0, 1)
        )
        action, other_action = transition.action[:, 0], other_transition.action[:, 0]
        is_deterministic = (action == other_action) & (np.abs(action) < 1) & ~transition.first
        return np.flatnonzero(is_deterministic).tolist()

    def measure_model_step(update_count):
        updated_state = resume_chunk(update_count, seed=0, ticks=0, updates=1)
        before, after = (
            concatenate_leaves(x.learner.weights.params["model"]) for x in (state, updated_state)
        )
        return np.linalg.norm(after - before)

    settle_updates = loop.config.settle_updates
    assert find_greedy_envs(settle_updates - 1) == []
    assert find_greedy_envs(settle_updates) == [7]
    settled_step = measure_model_step(settle_updates)
    assert settled_step > 0
    assert measure_model_step(settle_updates - 1) == pytest.approx(4 * settled_step, rel=1e-3)
