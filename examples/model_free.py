"""The categorical policy without a world model: an off-policy actor-critic on states.

The actor maximizes a learned Q function, as in TD3, so gradients reach the mode network through the
sampled mode. `python examples/model_free.py` trains it and the Gaussian actor.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import mjx_catpol
from mjx_catpol.agent.policy import GaussianPolicy
from mjx_catpol.envs import episodes
from mjx_catpol.envs.env import EnvState
from mjx_catpol.envs.episodes import EpisodeState, TickRow

ENV_COUNT, TICK_COUNT, UPDATES_PER_TICK, BATCH_SIZE, HIDDEN_UNITS = 64, 2000, 8, 256, 64
DISCOUNT, TARGET_UPDATE_RATE, ENTROPY_BONUS = 0.98, 0.01, 0.02

env = mjx_catpol.load("cartpole_swingup", obs="state", action_repeat=4)
ACTORS = {
    "categorical": mjx_catpol.CategoricalPolicy(env.action_size, HIDDEN_UNITS, head="clip"),
    "gaussian": GaussianPolicy(env.action_size, HIDDEN_UNITS, head="clip"),
}
critic = nn.Sequential(
    [nn.Dense(HIDDEN_UNITS), nn.relu, nn.Dense(HIDDEN_UNITS), nn.relu, nn.Dense(1)]
)
optimizer = optax.adam(1e-3)


class LearnerState(NamedTuple):
    params: dict[str, optax.Params]  # Of "actor" and "critic".
    target_critic_params: optax.Params
    optimizer_state: optax.OptState


class TrainState(NamedTuple):
    episode_state: EpisodeState[EnvState]
    replay: TickRow  # [TICK_COUNT + 1, ENV_COUNT, ...]
    learner: LearnerState


def compute_q_value(params: optax.Params, state: jax.Array, action: jax.Array) -> jax.Array:
    """Returns the critic's value [B] of `state` [B, S] and `action` [B, A]."""
    return critic.apply(params, jnp.concatenate([state, action], -1))[..., 0]


def compute_loss(
    params: dict[str, optax.Params],
    actor: nn.Module,
    target_critic_params: optax.Params,
    row: TickRow,
    next_row: TickRow,
    key: jax.Array,
) -> jax.Array:
    """Returns the sum of both losses. `next_row` holds the action and reward that follow `row`."""
    decision = actor.apply(params["actor"], next_row.record, key)
    next_value = compute_q_value(target_critic_params, next_row.record, decision.action)
    td_target = jax.lax.stop_gradient(next_row.reward + DISCOUNT * next_value)
    value = compute_q_value(params["critic"], row.record, next_row.action)
    td_error = (value - td_target) * ~next_row.first
    entropy = decision.mode_entropy + decision.action_entropy
    return (td_error**2 - next_value - ENTROPY_BONUS * entropy + decision.saturation).mean()


def update_learner(
    actor: nn.Module, learner: LearnerState, replay: TickRow, tick_count: jax.Array, key: jax.Array
) -> LearnerState:
    """Takes one gradient step on transitions from the first `tick_count` ticks of `replay`."""
    sample_key, noise_key = jax.random.split(key)
    indices = jax.random.randint(sample_key, BATCH_SIZE, 0, tick_count * ENV_COUNT)
    tick_indices, env_indices = jnp.divmod(indices, ENV_COUNT)
    row = jax.tree.map(lambda x: x[tick_indices, env_indices], replay)
    next_row = jax.tree.map(lambda x: x[tick_indices + 1, env_indices], replay)
    grads = jax.grad(compute_loss)(
        learner.params, actor, learner.target_critic_params, row, next_row, noise_key
    )
    updates, optimizer_state = optimizer.update(grads, learner.optimizer_state)
    params = optax.apply_updates(learner.params, updates)
    target_critic_params = optax.incremental_update(
        params["critic"], learner.target_critic_params, TARGET_UPDATE_RATE
    )
    return LearnerState(params, target_critic_params, optimizer_state)


def train_actor(actor: nn.Module, key: jax.Array) -> jax.Array:
    """Returns [10]: the mean score of the episodes that end in each tenth of training."""
    actor_key, critic_key, env_key, loop_key = jax.random.split(key, 4)

    def run_tick(tick_index: jax.Array, state: TrainState) -> TrainState:
        keys = jax.random.split(jax.random.fold_in(loop_key, tick_index), 1 + UPDATES_PER_TICK)
        action_key, update_keys = keys[0], keys[1:]
        observation = state.replay.record[tick_index]
        action = actor.apply(state.learner.params["actor"], observation, action_key).action
        episode_state, row = episodes.tick(env, state.episode_state, action)
        replay = jax.tree.map(lambda rows, x: rows.at[tick_index + 1].set(x), state.replay, row)

        def run_update(learner: LearnerState, key: jax.Array) -> tuple[LearnerState, None]:
            return update_learner(actor, learner, replay, tick_index + 1, key), None

        learner, _ = jax.lax.scan(run_update, state.learner, update_keys)
        return TrainState(episode_state, replay, learner)

    episode_state = episodes.begin(env, env_key, ENV_COUNT)
    episode_state, row = episodes.tick(env, episode_state, jnp.zeros((ENV_COUNT, env.action_size)))
    params = {
        "actor": actor.init(actor_key, row.record),
        "critic": critic.init(critic_key, jnp.concatenate([row.record, row.action], -1)),
    }
    state = TrainState(
        episode_state=episode_state,
        replay=jax.tree.map(lambda x: x[None].repeat(TICK_COUNT + 1, 0), row),
        learner=LearnerState(params, params["critic"], optimizer.init(params)),
    )
    replay = jax.lax.fori_loop(0, TICK_COUNT, run_tick, state).replay
    return replay.score[1:].reshape(10, -1).mean(1, where=replay.scored[1:].reshape(10, -1))


if __name__ == "__main__":
    for name, actor in ACTORS.items():
        scores = jax.jit(train_actor, static_argnums=0)(actor, jax.random.key(0))
        print(f"{name:12}", *(f"{score:4.0f}" for score in scores[1:]))
