"""A batch of B environments that reset automatically, in staggered phases, and after faults."""

import chex
import jax
import jax.numpy as jnp
from flax import struct

from mjx_catpol.envs.protocol import Environment, SimulationState

__all__ = ["EpisodeState", "TickRow", "begin", "record_frames", "restart_episodes", "tick"]

_INVERSE_GOLDEN_RATIO = 0.6180339887
_MAX_MAGNITUDE = 1e10  # MuJoCo's mjMAXVAL: a larger value means that the simulation diverged.


class EpisodeState[StateT: SimulationState](struct.PyTreeNode):
    """The state of B environments. Every leaf has the leading axis B, so it shards directly.

    Attributes:
      env_state: The current state of each environment.
      reset_state: The initial state of each environment's next episode, sampled in advance.
      reset_state_used: [B] bool, whether `reset_state` must be sampled again before its next use.
      key: [B, 2] uint32, the key data from which the next `reset_state` is sampled.
      needs_reset: [B] bool, whether the next tick starts an episode.
      step_limit: [B] int32, the control step at which the current episode ends.
      next_step_limit: [B] int32, the same for the next episode.
      score: [B], the return of the current episode so far.
    """

    env_state: StateT
    reset_state: StateT
    reset_state_used: jax.Array
    key: jax.Array
    needs_reset: jax.Array
    step_limit: jax.Array
    next_step_limit: jax.Array
    score: jax.Array


class TickRow(struct.PyTreeNode):
    """The result of one tick: one frame of each environment.

    Attributes:
      record: [B, record_size], the input of `Environment.observe`.
      action: [B, action_size], the clipped action that led to the frame; 0 where `first`.
      reward: [B], the reward of that action; 0 where `first`.
      first: [B] bool, whether the frame starts an episode.
      last: [B] bool, whether the frame ends an episode.
      steps: [B] int32, the control steps that this tick took.
      score: [B], the return of the episode so far.
      scored: [B] bool, whether the frame ends an episode of full length.
      fault: [B] bool, whether an invalid state, reward or action cut the episode short.
      reward_fault: [B] bool, the faults in which the state is finite and the reward is not.
      action_fault: [B] bool, the faults in which the action is not finite.
    """

    record: jax.Array
    action: jax.Array
    reward: jax.Array
    first: jax.Array
    last: jax.Array
    steps: jax.Array
    score: jax.Array
    scored: jax.Array
    fault: jax.Array
    reward_fault: jax.Array
    action_fault: jax.Array


def begin[StateT: SimulationState](
    env: Environment[StateT], key: jax.Array, count: int, stagger: bool = True
) -> EpisodeState[StateT]:
    """Returns a batch of environments whose first `tick` starts an episode.

    Args:
      env: The environment.
      key: The PRNG key of all initial states.
      count: The batch size B.
      stagger: Whether to shorten the first episodes, so that later ones end on different ticks.
    """
    keys = jax.random.key_data(jax.random.split(key, count))
    abstract_state = jax.eval_shape(env.init_state, keys[0])
    episode_length = jnp.full(count, env.episode_length, jnp.int32)
    # A low-discrepancy sequence: any contiguous slice, so each device's, covers the phases evenly.
    phase = (jnp.arange(count) * _INVERSE_GOLDEN_RATIO) % 1
    skipped_steps = (phase * env.agent_steps).astype(jnp.int32) * env.action_repeat

    def make_zero_states() -> StateT:
        return jax.tree.map(
            lambda leaf: jnp.zeros((count, *leaf.shape), leaf.dtype), abstract_state
        )

    return EpisodeState(
        env_state=make_zero_states(),
        reset_state=make_zero_states(),
        reset_state_used=jnp.ones(count, bool),
        key=keys,
        needs_reset=jnp.ones(count, bool),
        step_limit=episode_length,
        next_step_limit=episode_length - skipped_steps * stagger,
        score=jnp.zeros(count),
    )


def tick[StateT: SimulationState](
    env: Environment[StateT],
    episodes: EpisodeState[StateT],
    actions: jax.Array,
    *,
    restart_on_fault: bool = True,
) -> tuple[EpisodeState[StateT], TickRow]:
    """Advances each environment by one agent step, or resets it if its episode has ended.

    Args:
      env: The environment.
      episodes: The result of `begin` or of the previous `tick`.
      actions: [B, action_size]. An environment that is reset ignores its action.
      restart_on_fault: Whether a fault starts the next episode in the same tick. Otherwise the
        tick repeats the previous frame as the episode's `last`, with an action and reward of 0.

    Returns:
      The next state of the batch, and the frame that each environment has reached.
    """
    stepped_state, reward = jax.vmap(env.advance_state)(episodes.env_state, actions)
    state_fault, reward_fault, action_fault = (
        mask & ~episodes.needs_reset for mask in detect_faults(stepped_state, reward, actions)
    )
    fault = state_fault | reward_fault | action_fault
    is_discarded = first = episodes.needs_reset | fault
    is_last = stepped_state.steps >= episodes.step_limit
    reward = jnp.where(is_discarded, 0.0, reward)
    if not restart_on_fault:
        first, is_last = episodes.needs_reset, is_last | fault
        stepped_state = _select_rows(fault, episodes.env_state, stepped_state)
    next_episodes = episodes.replace(
        env_state=stepped_state, score=episodes.score + reward, needs_reset=is_last
    )
    next_episodes = restart_episodes(env, next_episodes, first)
    return next_episodes, TickRow(
        record=record_frames(env, next_episodes),
        action=jnp.where(is_discarded[:, None], 0.0, jnp.clip(actions, -1, 1)),
        reward=reward,
        first=first,
        last=next_episodes.needs_reset,
        steps=jnp.where(first, 0, stepped_state.steps - episodes.env_state.steps),
        score=next_episodes.score,
        scored=next_episodes.env_state.steps == env.episode_length,
        fault=fault,
        reward_fault=reward_fault,
        action_fault=action_fault,
    )


def record_frames[StateT: SimulationState](
    env: Environment[StateT], episodes: EpisodeState[StateT]
) -> jax.Array:
    """Returns [B, record_size], the finite input of `Environment.observe` for each environment."""
    # An initial state can be NaN, which the next tick reports as a fault.
    return jnp.nan_to_num(jax.vmap(env.record)(episodes.env_state))


def restart_episodes[StateT: SimulationState](
    env: Environment[StateT], episodes: EpisodeState[StateT], mask: jax.Array
) -> EpisodeState[StateT]:
    """Moves the environments that `mask` [B] selects to the start of their next episode."""
    chex.assert_equal_shape([mask, episodes.needs_reset])
    # A reset can cost hundreds of steps, and under `vmap` a branch runs for every environment.
    # So the batch samples its initial states together, about once per episode length.
    reset_state, reset_state_used, key = jax.lax.cond(
        jnp.any(mask & episodes.reset_state_used),
        lambda: _sample_reset_states(env, episodes),
        lambda: (episodes.reset_state, episodes.reset_state_used, episodes.key),
    )
    return EpisodeState(
        env_state=_select_rows(mask, reset_state, episodes.env_state),
        reset_state=reset_state,
        reset_state_used=reset_state_used | mask,
        key=key,
        needs_reset=episodes.needs_reset & ~mask,
        step_limit=jnp.where(mask, episodes.next_step_limit, episodes.step_limit),
        next_step_limit=jnp.where(mask, env.episode_length, episodes.next_step_limit),
        score=jnp.where(mask, 0.0, episodes.score),
    )


def detect_faults(
    state: SimulationState, reward: jax.Array, actions: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Checks the results `state` and `reward` [B] of applying `actions` [B, action_size].

    Returns:
      Three [B] bool masks: the state diverged; only the reward did; the action is not finite.
    """
    state_fault = ~_is_bounded(state)
    return state_fault, ~state_fault & ~_is_bounded(reward), ~jnp.isfinite(actions).all(-1)


def _sample_reset_states[StateT: SimulationState](
    env: Environment[StateT], episodes: EpisodeState[StateT]
) -> tuple[StateT, jax.Array, jax.Array]:
    """Replaces only the used reset states, so an environment's episodes depend only on its key."""
    keys = jax.vmap(jax.random.split)(episodes.key)
    sampled = (jax.vmap(env.init_state)(keys[:, 0]), keys[:, 1])
    reset_state, key = _select_rows(
        episodes.reset_state_used, sampled, (episodes.reset_state, episodes.key)
    )
    return reset_state, jnp.zeros_like(episodes.reset_state_used), key


def _is_bounded(tree: object) -> jax.Array:
    """Returns [B] bool: whether all of a row's values are below `_MAX_MAGNITUDE`, so not NaN."""
    is_leaf_bounded = [
        (jnp.abs(leaf) < _MAX_MAGNITUDE).all(tuple(range(1, leaf.ndim)))
        for leaf in jax.tree.leaves(tree)
    ]
    return jnp.stack(is_leaf_bounded).all(0)


def _select_rows[TreeT](mask: jax.Array, on_true: TreeT, on_false: TreeT) -> TreeT:
    """Applies `jnp.where` with `mask` [B] along the leading axis of every leaf."""

    def select_leaf(true_leaf: jax.Array, false_leaf: jax.Array) -> jax.Array:
        return jnp.where(mask.reshape(-1, *[1] * (true_leaf.ndim - 1)), true_leaf, false_leaf)

    return jax.tree.map(select_leaf, on_true, on_false)
