"""Accumulates metrics between log lines, in the loop's state, so that checkpoints include them."""

from typing import Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from mjx_catpol.agent.protocol import Metrics
from mjx_catpol.envs.episodes import TickRow


class MetricAccumulator(struct.PyTreeNode):
    """Scalar sums since the last log line, over all devices.

    Attributes:
      update_sums: The sum of each of the agent's metrics over the applied updates.
      applied_count: Updates that were applied.
      skipped_count: Updates that were skipped for a non-finite gradient.
      score_sum: The sum of the returns of the completed episodes.
      episode_count: Completed episodes of full length.
      fault_count: Episodes that a fault cut short.
      reward_fault_count: Those of `fault_count` in which only the reward was not finite.
    """

    update_sums: dict[str, chex.Array]
    applied_count: chex.Array
    skipped_count: chex.Array
    score_sum: chex.Array
    episode_count: chex.Array
    fault_count: chex.Array
    reward_fault_count: chex.Array

    @classmethod
    def make_empty(cls, metric_names: list[str]) -> Self:
        """Returns zeros on the host, for an agent with these `metric_names`."""
        zero_sum, zero_count = np.float32(0), np.int32(0)
        return cls(
            update_sums=dict.fromkeys(metric_names, zero_sum),
            applied_count=zero_count,
            skipped_count=zero_count,
            score_sum=zero_sum,
            episode_count=zero_count,
            fault_count=zero_count,
            reward_fault_count=zero_count,
        )

    def add_tick(self, row: TickRow, fault_count: Array, axis_name: str) -> Self:
        """Adds the episodes that end in this device's `row`, and all devices' `fault_count` []."""
        local_sums = (
            jnp.where(row.scored, row.score, 0).sum(),
            row.scored.sum(),
            row.reward_fault.sum(),
        )
        score_sum, episode_count, reward_fault_count = jax.lax.psum(local_sums, axis_name)
        return self.replace(
            score_sum=self.score_sum + score_sum,
            episode_count=self.episode_count + episode_count,
            fault_count=self.fault_count + fault_count,
            reward_fault_count=self.reward_fault_count + reward_fault_count,
        )

    def add_update(self, metrics: Metrics, is_skipped: Array) -> Self:
        """Counts one update, and adds its `metrics` unless `is_skipped` []."""
        update_sums = jax.tree.map(
            lambda total, value: total + jnp.where(is_skipped, 0, value), self.update_sums, metrics
        )
        return self.replace(
            update_sums=update_sums,
            applied_count=self.applied_count + ~is_skipped,
            skipped_count=self.skipped_count + is_skipped,
        )

    def compute_summary(self) -> dict[str, float]:
        """Returns means and counts by metric key. The accumulator must be on the host."""
        metrics: dict[str, float] = {}
        if self.episode_count:
            metrics["episode/score"] = float(self.score_sum / self.episode_count)
            metrics["episode/count"] = int(self.episode_count)
        if self.applied_count:
            for name, total in self.update_sums.items():
                metrics[name] = float(total / self.applied_count)
        return metrics | {
            "faults/physics": int(self.fault_count - self.reward_fault_count),
            "faults/reward": int(self.reward_fault_count),
            "faults/gradient": int(self.skipped_count),
        }
