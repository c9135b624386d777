"""The interface that training and evaluation require of an agent."""

from typing import Any, NamedTuple, Protocol

from flax import struct
from jax import Array

from mjx_catpol.agent.policy import Decision
from mjx_catpol.agent.settings import Spaces

# "pixels": uint8 [..., height, width, 3], "state": float32 [..., S], or both.
type Observations = dict[str, Array]
type Metrics = dict[str, Array]


class Batch(struct.PyTreeNode):
    """B sequences of T time steps from replay.

    Attributes:
      obs: [B, T, ...] observations.
      action: [B, T, A], the action that led to each observation.
      reward: [B, T], the reward of that action.
      first: [B, T] bool, whether the observation starts an episode.
      policy_state: [B, ...], the recurrent state that precedes each sequence. None means the
        state that precedes an episode.
    """

    obs: Observations
    action: Array
    reward: Array
    first: Array
    policy_state: Any = None


class UpdateResult[LearnerT, PolicyStateT](NamedTuple):
    """The result of one update.

    Attributes:
      learner: The next learner state.
      metrics: Scalars, by the agent's `metric_names`.
      policy_states: [B, T, ...], the recurrent state after each observation of the batch.
    """

    learner: LearnerT
    metrics: Metrics
    policy_states: PolicyStateT


class LearnerState[WeightsT](Protocol):
    """A pytree that holds everything that the next update depends on."""

    @property
    def weights(self) -> WeightsT:
        """The weights that collect data."""

    @property
    def averaged_weights(self) -> WeightsT:
        """The weights that are evaluated, and that `load_policy` restores."""

    @property
    def consecutive_skip_counts(self) -> list[Array]:
        """For each optimizer, [] consecutive updates skipped for a non-finite gradient."""


class Agent[WeightsT, LearnerT: LearnerState, PolicyStateT](Protocol):
    """An agent as pure functions. Its weights and policy state are opaque pytrees."""

    @property
    def spaces(self) -> Spaces:
        """The observation and action spaces."""

    @property
    def mode_shape(self) -> tuple[int, int]:
        """(N, M) of `Decision.mode`."""

    @property
    def metric_names(self) -> list[str]:
        """The keys of the metrics that `update` returns."""

    def init(self, key: Array) -> LearnerT:
        """Returns the learner state before the first update."""

    def init_policy_state(self, batch_size: int) -> PolicyStateT:
        """Returns the recurrent state [batch_size, ...] that precedes an episode."""

    def compress_observations(self, obs: Observations) -> Observations:
        """Returns the part of `obs` that the agent uses, such as smaller frames.

        `act` and `update` accept it in place of `obs`, with the same results.
        """

    def act(
        self,
        weights: WeightsT,
        policy_state: PolicyStateT,
        obs: Observations,
        previous_action: Array,
        first: Array,
        key: Array | None = None,
        greedy: Array | None = None,
    ) -> tuple[PolicyStateT, Decision]:
        """Selects an action for each of B environments.

        Args:
          weights: The `weights` or `averaged_weights` of a learner state.
          policy_state: [B, ...], from `init_policy_state` or the previous call.
          obs: [B, ...] observations.
          previous_action: [B, A], the action that led to `obs`.
          first: [B] bool, whether `obs` starts an episode, which resets the policy state.
          key: The PRNG key for sampling. Without one, every action is greedy.
          greedy: [B] bool, the environments that act greedily even with a `key`.

        Returns:
          The next policy state and the decision, both [B, ...].
        """

    def update(
        self, learner: LearnerT, batch: Batch, keys: Array
    ) -> UpdateResult[LearnerT, PolicyStateT]:
        """Applies one gradient step.

        Args:
          learner: The current learner state.
          batch: This device's sequences, [B, T, ...].
          keys: [B] PRNG keys. With one per sequence, the noise is independent of the sharding.
        """

    def select_greedy_envs(self, learner: LearnerT, env_count: int) -> Array:
        """Returns [env_count] bool: the environments that collect without any noise."""

    def predict_observations(
        self, weights: WeightsT, context: Observations, actions: Array
    ) -> Observations:
        """Reconstructs the start of one sequence, and predicts the remainder open loop.

        Args:
          weights: The `weights` or `averaged_weights` of a learner state.
          context: [C, ...], the first C <= T observations.
          actions: [T, A], where `actions[t]` led to observation t.

        Returns:
          [T, ...] floats, in the units of the observations and at the decoder's resolution.
        """
