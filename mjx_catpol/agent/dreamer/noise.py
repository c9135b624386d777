"""The noise of an update, sampled at once because sampling inside a recurrence is slow."""

import math

import jax
from flax import struct
from jax import Array

from mjx_catpol.agent.policy import Policy, PolicyNoise
from mjx_catpol.agent.settings import AgentSettings
from mjx_catpol.agent.trees import merge_leading_axes, swap_leading_axes


class UpdateNoise(struct.PyTreeNode):
    """All the noise of one update, time-major.

    Attributes:
      posterior: [T, B, Z], for the latent states of the batch.
      prior: [H, K, Z], for the imagined latent states.
      actor: [H, K, ...], for the imagined actions.
    """

    posterior: Array
    prior: Array
    actor: PolicyNoise


def sample_update_noise(
    keys: Array, sequence_length: int, actor: Policy, settings: AgentSettings
) -> UpdateNoise:
    """Returns the noise of B sequences, each sampled from its own entry of `keys` [B]."""
    rollout_shape = (math.ceil(sequence_length / settings.imagine_stride), settings.horizon)

    def sample_sequence_noise(key: Array) -> tuple[Array, Array, PolicyNoise]:
        posterior_key, prior_key, actor_key = jax.random.split(key, 3)
        return (
            jax.random.normal(posterior_key, (sequence_length, settings.stoch_size)),
            jax.random.normal(prior_key, (*rollout_shape, settings.stoch_size)),
            actor.sample_noise(actor_key, rollout_shape),
        )

    posterior, prior, actor_noise = jax.vmap(sample_sequence_noise)(keys)
    prior, actor_noise = merge_leading_axes((prior, actor_noise))
    return swap_leading_axes(UpdateNoise(posterior=posterior, prior=prior, actor=actor_noise))
