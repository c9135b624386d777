"""Evaluates a policy for complete episodes, on the device."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from mjx_catpol.agent.protocol import Agent
from mjx_catpol.agent.trees import swap_leading_axes
from mjx_catpol.backend.traces import cache_trace
from mjx_catpol.envs.episodes import detect_faults
from mjx_catpol.envs.protocol import Environment, SimulationState
from mjx_catpol.storage.faults import EVALUATION_FAULT_CAUSES

_MAX_BATCH_SIZE = 256  # Episodes per call, which bounds memory.
_EVALUATION_KEY_TAG = 0x6576616C  # "eval": separates the initial states from those of training.


class EvaluationRollouts[ArrayT: (np.ndarray, Array)](struct.PyTreeNode):
    """E episodes of T actions.

    Attributes:
      score: [E], the return, or NaN if a fault cut the episode short.
      fault: [E, 3] bool, which of `EVALUATION_FAULT_CAUSES` did so first, if any.
      record: [E, T, record_size], the record from which each action was selected.
      action: [E, T, action_size].
      mode: [E, T, N], the class index of each of the N mode variables.
    """

    score: ArrayT
    fault: ArrayT
    record: ArrayT
    action: ArrayT
    mode: ArrayT

    def get_complete_scores(self) -> np.ndarray:
        """Returns the scores of the episodes without a fault."""
        return np.asarray(self.score)[~np.asarray(self.fault).any(-1)]

    def count_faults(self) -> dict[str, int]:
        """Returns the number of episodes that each cause cut short."""
        return dict(zip(EVALUATION_FAULT_CAUSES, self.fault.sum(0).tolist(), strict=True))


class _RolloutCarry(NamedTuple):
    env_state: SimulationState
    policy_state: Any
    action: Array
    fault: Array


class GreedyEvaluator[WeightsT]:
    """Runs episodes, whose initial states depend only on the seed and the episode index."""

    def __init__(
        self, env: Environment, agent: Agent[WeightsT, Any, Any], trace_key: str | None = None
    ) -> None:
        self._env, self._agent = env, agent
        self._run_batch = jax.jit(cache_trace(self._run_episodes, trace_key))

    def __call__(
        self, weights: WeightsT, episode_count: int, seed: int
    ) -> EvaluationRollouts[np.ndarray]:
        """Returns the first `episode_count` episodes of `seed` under the greedy policy."""
        batch_size = min(episode_count, _MAX_BATCH_SIZE)
        batches = [
            jax.device_get(self._run_batch(weights, np.uint32(seed), start + np.arange(batch_size)))
            for start in range(0, episode_count, batch_size)
        ]
        return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:episode_count], *batches)

    def compile_program(self, weights: WeightsT, episode_count: int) -> None:
        """Compiles the program of `__call__` ahead of time. `weights` may be abstract."""
        abstract_weights = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), weights)
        episode_indices = np.arange(min(episode_count, _MAX_BATCH_SIZE))
        self._run_batch.lower(abstract_weights, np.uint32(0), episode_indices).compile()

    def sample_branches(
        self, weights: WeightsT, episode_count: int, seed: int
    ) -> EvaluationRollouts[np.ndarray]:
        """Returns episodes of the stochastic policy, all from the initial state of episode 0."""
        episode_indices = np.zeros(episode_count, int)
        run_batch = jax.jit(self._run_episodes, static_argnames="stochastic")
        rollouts = run_batch(weights, np.uint32(seed), episode_indices, stochastic=True)
        return jax.device_get(rollouts)

    def _run_episodes(
        self, weights: WeightsT, seed: Array, episode_indices: Array, stochastic: bool = False
    ) -> EvaluationRollouts[Array]:
        env, agent, batch_size = self._env, self._agent, len(episode_indices)

        def run_step(carry: _RolloutCarry, time: Array) -> tuple[_RolloutCarry, tuple[Array, ...]]:
            record, first = jax.vmap(env.record)(carry.env_state), jnp.full(batch_size, time == 0)
            obs = jax.vmap(env.observe)(record)
            obs = {name: obs[name] for name in agent.spaces.obs}
            action_key = jax.random.fold_in(jax.random.PRNGKey(seed), time) if stochastic else None
            policy_state, decision = agent.act(
                weights, carry.policy_state, obs, carry.action, first, action_key
            )
            env_state, reward = jax.vmap(env.advance_state)(carry.env_state, decision.action)
            state_fault, reward_fault, action_fault = detect_faults(
                env_state, reward, decision.action
            )
            fault = jnp.stack([action_fault, state_fault, reward_fault], -1)
            fault &= jnp.cumsum(fault, -1) == 1  # Only the cause of highest precedence.
            fault = jnp.where(carry.fault.any(-1, keepdims=True), carry.fault, fault)
            outputs = (reward, record, decision.action, decision.mode.argmax(-1))
            return _RolloutCarry(env_state, policy_state, decision.action, fault), outputs

        reset_key = jax.random.fold_in(jax.random.PRNGKey(seed), _EVALUATION_KEY_TAG)
        reset_keys = jax.vmap(jax.random.fold_in, (None, 0))(reset_key, episode_indices)
        initial_carry = _RolloutCarry(
            env_state=jax.vmap(env.init_state)(reset_keys),
            policy_state=agent.init_policy_state(batch_size),
            action=jnp.zeros((batch_size, env.action_size)),
            fault=jnp.zeros((batch_size, len(EVALUATION_FAULT_CAUSES)), bool),
        )
        carry, outputs = jax.lax.scan(run_step, initial_carry, jnp.arange(env.agent_steps))
        reward, record, action, mode = outputs  # [T, E, ...]
        score = jnp.where(carry.fault.any(-1), jnp.nan, reward.sum(0))
        record, action, mode = swap_leading_axes((record, action, mode))
        return EvaluationRollouts(
            score=score, fault=carry.fault, record=record, action=action, mode=mode
        )
