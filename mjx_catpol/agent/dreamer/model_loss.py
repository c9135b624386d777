"""The world model's loss, as a pure function of parameters, data and presampled noise."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.lax import stop_gradient

from mjx_catpol.agent.dreamer.networks import Networks, Params
from mjx_catpol.agent.dreamer.world_model import DiagonalGaussian, LatentState, WorldModel
from mjx_catpol.agent.protocol import Batch, Metrics
from mjx_catpol.agent.recurrence import scan_recurrent_cell
from mjx_catpol.agent.returns import compute_lambda_returns
from mjx_catpol.agent.settings import AgentSettings
from mjx_catpol.agent.trees import average_over_devices, merge_leading_axes


def compute_world_model_loss(
    params: Params,
    critic_params: Params,
    batch: Batch,
    initial_state: LatentState,
    noise: Array,
    networks: Networks,
    settings: AgentSettings,
    axis_name: str | None,
) -> tuple[Array, tuple[LatentState, Metrics]]:
    """Computes the weighted sum of the reconstruction, reward, KL and auxiliary losses.

    Args:
      params: The parameters of "model".
      critic_params: The parameters of "critic", from which the returns bootstrap.
      batch: Time-major sequences [T, B] with normalized observations.
      initial_state: [B], the latent states that precede the sequences.
      noise: [T, B, Z] standard normal noise of the posterior.
      networks: The modules of `params`.
      settings: The loss weights and the free nats.
      axis_name: The mesh axis that shards the batch, if any.

    Returns:
      The scalar loss, and as auxiliary data the posterior states [T, B] and the mean of
      each unweighted term.
    """

    def observe_step(
        params: Params, latent: LatentState, inputs: Any
    ) -> tuple[LatentState, DiagonalGaussian]:
        return networks.apply_model(params, WorldModel.observe_step, latent, *inputs)

    rows = merge_leading_axes(batch)
    embedding = networks.apply_model(params, WorldModel.encode_observations, rows.obs)
    inputs = (batch.action, embedding.reshape(*batch.first.shape, -1), batch.first, noise)
    latents, posteriors = scan_recurrent_cell(
        observe_step, params, initial_state, inputs, unroll=networks.unrolls_time
    )
    latent, posterior = merge_leading_axes((latents, posteriors))

    # Every term is [T * B].
    decoded_obs = networks.apply_model(params, WorldModel.decode_observations, latent, rows.obs)
    losses = jax.tree.map(_compute_reconstruction_loss, decoded_obs, rows.obs)
    loss = sum(losses.values())
    reward = networks.apply_model(params, WorldModel.predict_reward, latent.features)
    # No action leads to the first observation of an episode, so it has no reward to predict.
    losses["reward"] = optax.l2_loss(reward, rows.reward) * ~rows.first
    loss += settings.reward_weight * losses["reward"]

    # KL balancing: one term trains the prior, and the other regularizes the posterior.
    prior = networks.apply_model(params, WorldModel.compute_prior, latent.deter)
    losses["kl"] = stop_gradient(posterior).compute_kl(prior)
    kl_loss = settings.prior_weight * losses["kl"]
    kl_loss += settings.posterior_weight * posterior.compute_kl(stop_gradient(prior))
    mean_kl = average_over_devices(stop_gradient(losses["kl"]).mean(), axis_name)
    loss += (mean_kl > settings.free_nats) * kl_loss

    if settings.contrast_weight:
        codes = networks.apply_model(params, WorldModel.compute_codes, latent.deter, embedding)
        losses["contrast"] = compute_contrastive_loss(*codes, axis_name) * ~rows.first
        loss += settings.contrast_weight * losses["contrast"]
    if settings.value_weight:
        value = networks.predict_value(critic_params, stop_gradient(latents.features))
        prediction = networks.apply_model(params, WorldModel.predict_return, latent.features)
        losses["value"] = compute_return_loss(
            prediction.reshape(value.shape), value, batch, settings
        )
        loss += settings.value_weight * losses["value"]
    metrics = {f"loss/{name}": term.mean() for name, term in losses.items()}
    return loss.mean(), (latents, metrics)


def compute_contrastive_loss(prediction: Array, code: Array, axis_name: str | None) -> Array:
    """Returns [N] InfoNCE losses: each `prediction` must identify its own `code` among all.

    Args:
      prediction: [N, C], the mean of a unit-variance Gaussian over codes.
      code: [N, C].
      axis_name: The mesh axis that shards the rows, if any. All devices' codes are candidates.
    """
    candidates = code if axis_name is None else jax.lax.all_gather(code, axis_name, tiled=True)
    # These are log-densities up to a term in `prediction` alone, which cancels.
    logits = prediction @ candidates.T - 0.5 * jnp.square(candidates).sum(-1)
    return jax.nn.logsumexp(logits, -1) - (code * (prediction - 0.5 * code)).sum(-1)


def compute_return_loss(
    prediction: Array, value: Array, batch: Batch, settings: AgentSettings
) -> Array:
    """Returns [T * B] squared errors of `prediction` for the lambda returns of `batch`.

    Args:
      prediction: [T, B], in units of `value_scale`.
      value: [T, B], the critic's values.
      batch: Time-major sequences [T, B]. One that spans a reset has no loss, nor has the last row.
      settings: The discount, lambda and `value_scale`.
    """
    reward = jnp.where(batch.first, 0, batch.reward)
    returns = compute_lambda_returns(reward, value, settings.discount, settings.return_lambda)
    error = optax.l2_loss(prediction[:-1], returns / settings.value_scale) * ~batch.first.any(0)
    return jnp.pad(error, ((0, 1), (0, 0))).ravel()


def _compute_reconstruction_loss(prediction: Array, target: Array) -> Array:
    """Returns [B] negative log-likelihoods of a unit-variance Gaussian, up to a constant."""
    return optax.l2_loss(prediction, target).reshape(len(target), -1).sum(-1)
