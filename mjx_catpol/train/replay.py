"""A replay buffer on the device: one ring buffer per environment, sampled across episodes.

It stores records, from which `Environment.observe` renders the observations again.
"""

from typing import Any, Self

import chex
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array


class Transition(struct.PyTreeNode):
    """One time step.

    Attributes:
      record: [..., record_size], the input of `Environment.observe`.
      action: [..., action_size], the action that led to the record.
      reward: [...], the reward of that action.
      first: [...] bool, whether the record starts an episode.
      policy_state: [...], the agent's recurrent state before the record, if replay keeps it.
    """

    record: Array
    action: Array
    reward: Array
    first: Array
    policy_state: Any = None


class ReplayState(struct.PyTreeNode):
    """The ring buffers of B environments, which are written in lockstep.

    Attributes:
      rows: [B, capacity] transitions.
      head: [] int32, the index of the next write.
      size: [] int32, the number of valid rows per environment.
    """

    rows: Transition
    head: Array
    size: Array

    @classmethod
    def make_empty(cls, template: Transition, capacity: int) -> Self:
        """Returns a buffer for `capacity` transitions shaped as `template` [B]."""
        rows = jax.tree.map(
            lambda x: jnp.zeros((len(x), capacity, *x.shape[1:]), x.dtype), template
        )
        return cls(rows=rows, head=jnp.int32(0), size=jnp.int32(0))

    def add_transition(self, transition: Transition) -> Self:
        """Returns the buffer with `transition` [B] appended, over the oldest row if it is full."""
        env_count, capacity = self.rows.first.shape
        chex.assert_tree_shape_prefix(transition, (env_count,))
        rows = jax.tree.map(
            lambda buffer, x: jax.lax.dynamic_update_index_in_dim(buffer, x, self.head, axis=1),
            self.rows,
            transition,
        )
        return self.replace(
            rows=rows, head=(self.head + 1) % capacity, size=jnp.minimum(self.size + 1, capacity)
        )

    def sample_indices(
        self, key: Array, batch_size: int, length: int, recency: float = 1.0
    ) -> tuple[Array, Array]:
        """Returns the index into `rows` of [batch_size, length] sampled sequences.

        A sequence may span a reset, but never the head. `length` must not exceed `size`.
        Its age, as a fraction of the greatest, is a uniform variable to the power of `recency`.
        """
        env_count, capacity = self.rows.first.shape
        env_key, offset_key = jax.random.split(key)
        env_index = jax.random.randint(env_key, (batch_size, 1), 0, env_count)
        last_offset = self.size - length
        if recency == 1:  # Exact for any size, which a float32 variable is not.
            offset = jax.random.randint(offset_key, (batch_size, 1), 0, last_offset + 1)
        else:
            age = (last_offset + 1) * jax.random.uniform(offset_key, (batch_size, 1)) ** recency
            offset = jnp.maximum(last_offset - age.astype(jnp.int32), 0)
        row_index = (self.head - self.size + offset + jnp.arange(length)) % capacity
        return env_index, row_index

    def get_rows(self, index: tuple[Array, Array]) -> Transition:
        """Returns the transitions at `index`, a pair of environment and row indices."""
        return jax.tree.map(lambda buffer: buffer[index], self.rows)

    def set_policy_states(self, index: tuple[Array, Array], policy_states: Any) -> Self:
        """Returns the buffer with the rows at `index` set to `policy_states`."""
        env_count, capacity = self.rows.first.shape
        env_index, row_index = (x.ravel() for x in jnp.broadcast_arrays(*index))
        # A GPU applies writes to one row in any order, so all but the last are dropped.
        flat_index = env_index * capacity + row_index
        order = jnp.argsort(flat_index, stable=True)
        is_repeated = jnp.diff(flat_index[order], append=-1) == 0
        is_dropped = jnp.zeros_like(is_repeated).at[order].set(is_repeated, unique_indices=True)
        env_index = jnp.where(is_dropped, env_count, env_index)

        def write_rows(buffer: Array, values: Array) -> Array:
            values = values.reshape(len(env_index), *buffer.shape[2:])
            return buffer.at[env_index, row_index].set(values, mode="drop")

        policy_state = jax.tree.map(write_rows, self.rows.policy_state, policy_states)
        return self.replace(rows=self.rows.replace(policy_state=policy_state))

    def get_latest_index(self) -> tuple[Array, Array]:
        """Returns the index of each environment's latest transition."""
        env_count, capacity = self.rows.first.shape
        return jnp.arange(env_count), (self.head - 1) % capacity
