"""Tests the replay buffer, on transitions that encode their environment and time."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import mjx_catpol
from mjx_catpol import Config
from mjx_catpol.train.replay import ReplayState, Transition


def make_indexed_transition(env_count, time):
    record = jnp.stack([jnp.arange(env_count), jnp.full(env_count, time)], -1).astype(jnp.float32)
    return Transition(
        record=record,
        action=record[:, 1:] + 0.5,
        reward=-record[:, 1],
        first=jnp.full(env_count, time % 3 == 0),
    )


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 7), st.integers(2, 6), st.integers(0, 9), st.integers(0, 60))
def test_sequences_are_consecutive_and_cover_buffer(
    env_count, length, extra_capacity, extra_write_count
):
    capacity, write_count = length + extra_capacity, length + extra_write_count

    def add_transition(time, replay):
        return replay.add_transition(make_indexed_transition(env_count, time))

    @jax.jit
    def fill_and_sample():
        replay = ReplayState.make_empty(make_indexed_transition(env_count, 0), capacity)
        replay = jax.lax.fori_loop(0, write_count, add_transition, replay)
        return replay.get_rows(replay.sample_indices(jax.random.key(0), 2000, length))

    rows = jax.device_get(fill_and_sample())
    env_index, time = rows.record[..., 0], rows.record[..., 1]
    assert (np.diff(time) == 1).all()
    assert (np.diff(env_index) == 0).all()
    start_times = range(max(write_count - capacity, 0), write_count - length + 1)
    expected = {(index, start) for index in range(env_count) for start in start_times}
    assert set(zip(env_index[:, 0], time[:, 0], strict=True)) == expected
    np.testing.assert_array_equal(rows.action[..., 0], time + 0.5)
    np.testing.assert_array_equal(rows.reward, -time)
    np.testing.assert_array_equal(rows.first, time % 3 == 0)


def test_recency_gives_power_law_of_ages():
    replay = ReplayState.make_empty(make_indexed_transition(1, 0), 70).replace(head=65, size=65)
    sample_indices = jax.jit(ReplayState.sample_indices, static_argnums=(2, 3, 4))
    _, row_index = sample_indices(replay, jax.random.key(0), 20_000, 2, 3.0)
    age = 63 - np.asarray(row_index[:, 0])  # of 64 sequences
    assert (age.min(), age.max()) == (0, 63)
    fractions = [(age < limit).mean() for limit in (1, 8, 27)]
    np.testing.assert_allclose(fractions, [0.25, 0.5, 0.75], atol=0.01)


def test_set_policy_states_keeps_last_write_to_each_row():
    template = make_indexed_transition(2, 0).replace(policy_state=jnp.zeros((2, 1)))
    index = (np.array([[0], [1], [0]]), np.array([[0, 1], [1, 2], [1, 2]]))
    values = np.arange(1.0, 7).reshape(3, 2, 1)
    replay = jax.jit(ReplayState.set_policy_states)(
        ReplayState.make_empty(template, 4), index, values
    )
    np.testing.assert_array_equal(replay.rows.policy_state[..., 0], [[1, 5, 6, 0], [0, 3, 4, 0]])


def test_ten_million_walker_steps_fit_in_one_gigabyte():
    config, env = Config(preset="paper"), mjx_catpol.load("walker_walk")
    env_count = config.batch_envs
    assert env_count * config.replay_rows * config.action_repeat >= 10**7
    template = Transition(
        record=np.zeros((env_count, env.record_size), np.float32),
        action=np.zeros((env_count, env.action_size), np.float32),
        reward=np.zeros(env_count, np.float32),
        first=np.zeros(env_count, bool),
    )
    replay = jax.eval_shape(lambda: ReplayState.make_empty(template, config.replay_rows))
    assert sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(replay)) < 10**9
