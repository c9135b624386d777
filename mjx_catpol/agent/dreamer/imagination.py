"""The gradients of the actor and the critic, from rollouts that the world model imagines."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.lax import stop_gradient

from mjx_catpol.agent.dreamer.networks import Networks, Params
from mjx_catpol.agent.dreamer.noise import UpdateNoise
from mjx_catpol.agent.dreamer.world_model import LatentState, WorldModel
from mjx_catpol.agent.policy import Decision, PolicyNoise, apply_straight_through
from mjx_catpol.agent.protocol import Metrics
from mjx_catpol.agent.returns import compute_lambda_returns
from mjx_catpol.agent.settings import AgentSettings
from mjx_catpol.agent.trees import average_over_devices, merge_leading_axes, swap_leading_axes


def compute_behavior_gradients(
    params: Params,
    latents: LatentState,
    noise: UpdateNoise,
    gradient_decay: Array | float,
    networks: Networks,
    settings: AgentSettings,
    axis_name: str | None,
) -> tuple[Params, Metrics]:
    """Returns this device's gradients of "actor" and "critic", and metrics.

    The actor maximizes lambda returns by backpropagation through the frozen world model and
    critic, and the critic regresses on the same returns. The actor's input passes no gradient, so
    the rollout only yields each action's gradient, and one batch passes them all to the actor.

    Args:
      params: The parameters of all three networks.
      latents: [T, B] posterior states, from which K rollouts of H actions start.
      noise: The result of `sample_update_noise`.
      gradient_decay: The factor on the actor's gradient at each imagined transition.
      networks: The modules of `params`.
      settings: The stride of the start states, and the coefficients of the objective.
      axis_name: The mesh axis that shards the batch, if any.
    """
    start_states = _select_start_states(latents, settings.imagine_stride)
    # Both losses are means over [H - 1, K].
    discounts = settings.discount ** np.arange(settings.horizon - 1, dtype=np.float32)[:, None]

    def imagine_step(
        latent: LatentState, inputs: tuple[PolicyNoise, Array, Array]
    ) -> tuple[LatentState, Array]:
        actor_noise, prior_noise, action_offset = inputs
        action = networks.select_action(params, stop_gradient(latent.features), actor_noise).action
        latent = jax.tree.map(lambda x: apply_straight_through(x, gradient_decay * x), latent)
        latent = networks.apply_model(
            params, WorldModel.imagine_step, latent, action + action_offset, prior_noise
        )
        return latent, latent.features

    def compute_objective(action_offsets: Array) -> tuple[Array, tuple[Array, ...]]:
        inputs = (noise.actor, noise.prior, action_offsets)
        _, features = jax.lax.scan(imagine_step, start_states, inputs, unroll=networks.unrolls_time)
        reward = networks.apply_model(
            params, WorldModel.predict_reward, merge_leading_axes(features)
        ).reshape(settings.horizon, -1)
        value = networks.predict_value(params, features)  # [H, K]
        returns = compute_lambda_returns(reward, value, settings.discount, settings.return_lambda)
        return (returns * discounts).mean(), (features, reward, value, returns)

    (objective, (features, reward, value, returns)), action_grads = jax.value_and_grad(
        compute_objective, has_aux=True
    )(jnp.zeros_like(noise.actor.normal))
    if settings.action_grad_clip is not None:
        action_grads = clip_to_rms_norm(action_grads, settings.action_grad_clip, axis_name)
    actor_inputs = jnp.concatenate([start_states.features[None], features[:-1]])

    def compute_loss(params: Params) -> tuple[Array, Metrics]:
        decisions = networks.select_action(params, *merge_leading_axes((actor_inputs, noise.actor)))
        decisions = jax.tree.map(lambda x: x.reshape(*reward.shape, *x.shape[1:]), decisions)
        entropy = decisions.mode_entropy + decisions.action_entropy
        bonus = (discounts * (settings.entropy_bonus * entropy - decisions.saturation)[:-1]).mean()
        actor_loss = -bonus - apply_straight_through(
            objective, (action_grads * decisions.action).sum()
        )
        predicted_returns = networks.predict_value(params, features)[:-1]
        critic_loss = (discounts * optax.l2_loss(predicted_returns, returns)).mean()
        return actor_loss + critic_loss, {
            "loss/actor": actor_loss,
            "loss/critic": critic_loss,
            "imagined/reward": reward.mean(),
            "imagined/value": value.mean(),
            **compute_policy_metrics(stop_gradient(decisions), axis_name),
        }

    return jax.grad(compute_loss, has_aux=True)(
        {name: params[name] for name in ("actor", "critic")}
    )


def clip_to_rms_norm(vectors: Array, factor: float, axis_name: str | None) -> Array:
    """Limits the norm of each of `vectors` [..., A] to `factor` times their root mean square.

    A mean would nearly vanish where few actions matter, and then clip just those.
    """
    norm = jnp.linalg.norm(vectors, axis=-1, keepdims=True)
    limit = factor * jnp.sqrt(average_over_devices(jnp.square(norm).mean(), axis_name))
    return jnp.where(norm > limit, vectors * limit / norm, vectors)


def compute_policy_metrics(decisions: Decision, axis_name: str | None) -> Metrics:
    """Returns the scalar metrics of `decisions` [H, K], which `axis_name` may shard.

    Returns:
      "action/std", and for a categorical policy two means over its variables: "mode/entropy" in
      nats, and "mode/usage", the perplexity of the sampled classes.
    """
    metrics = {"action/std": decisions.std.mean()}
    if variable_count := decisions.mode.shape[-2]:
        frequencies = average_over_devices(decisions.mode.mean((0, 1)), axis_name)  # [N, M]
        metrics["mode/entropy"] = decisions.mode_entropy.mean() / variable_count
        metrics["mode/usage"] = jnp.exp(jax.scipy.special.entr(frequencies).sum(-1)).mean()
    return metrics


def _select_start_states(latents: LatentState, stride: int) -> LatentState:
    """Maps [T, B] to [K], aligned to include the last time step, which has the most context."""
    offset = (len(latents.deter) - 1) % stride
    return merge_leading_axes(swap_leading_axes(jax.tree.map(lambda x: x[offset::stride], latents)))
