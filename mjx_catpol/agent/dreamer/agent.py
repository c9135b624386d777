"""Dreamer as an `Agent`: a world model learned from replay, and an actor from imagination."""

from typing import Any, cast

import chex
import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array
from jax.flatten_util import ravel_pytree

from mjx_catpol.agent.dreamer.imagination import compute_behavior_gradients
from mjx_catpol.agent.dreamer.model_loss import compute_world_model_loss
from mjx_catpol.agent.dreamer.networks import Networks, Params
from mjx_catpol.agent.dreamer.noise import sample_update_noise
from mjx_catpol.agent.dreamer.normalizer import Normalizer, NormalizerState
from mjx_catpol.agent.dreamer.world_model import LatentState, WorldModel
from mjx_catpol.agent.optimizers import make_optimizer
from mjx_catpol.agent.policy import Decision
from mjx_catpol.agent.protocol import Batch, Metrics, Observations, UpdateResult
from mjx_catpol.agent.settings import AgentSettings, Spaces
from mjx_catpol.agent.trees import average_over_devices, swap_leading_axes
from mjx_catpol.backend import Backend

# These apply after `settle_updates` updates.
_SETTLED_MODEL_LR_FACTOR = 0.25
_SETTLED_GRADIENT_DECAY = 0.8
_SETTLED_GREEDY_STRIDE = 8


class Weights(struct.PyTreeNode):
    """Everything that acting depends on: the networks' parameters and the normalizer's moments."""

    params: Params
    moments: NormalizerState


class DreamerState(struct.PyTreeNode):
    """Dreamer's `LearnerState`.

    Attributes:
      weights: The current weights.
      averaged_weights: Their exponential moving average over about `average_updates` updates.
      optimizers: The optax state of each network, by the keys of `Params`.
      actor_delay: [] int32, the updates left before the actor starts to learn.
    """

    weights: Weights
    averaged_weights: Weights
    optimizers: dict[str, Any]
    actor_delay: Array

    @property
    def consecutive_skip_counts(self) -> list[Array]:
        return [state.notfinite_count for state in self.optimizers.values()]


class DreamerAgent:
    """Implements `mjx_catpol.agent.protocol.Agent`, which documents the methods.

    Args:
      settings: The architecture and the hyperparameters.
      spaces: The observation and action spaces.
      backend: Selects the compute dtype and the convolution implementation.
      axis_name: The mesh axis that shards each batch in `update`, if any.
    """

    def __init__(
        self,
        settings: AgentSettings,
        spaces: Spaces,
        backend: Backend,
        axis_name: str | None = None,
    ) -> None:
        self.settings, self.spaces = settings, spaces
        self._axis_name = axis_name
        self._normalizer = Normalizer(settings, spaces)
        self._networks = Networks(settings, spaces.action_size, backend)
        optimizer_settings = {
            "model": (settings.model_optimizer, settings.model_lr),
            "actor": (settings.behavior_optimizer, settings.actor_lr),
            "critic": (settings.behavior_optimizer, settings.critic_lr),
        }
        self._optimizers = {
            name: make_optimizer(algorithm, learning_rate, settings, self._networks.dtype)
            for name, (algorithm, learning_rate) in optimizer_settings.items()
        }

    @property
    def mode_shape(self) -> tuple[int, int]:
        return self._networks.actor.mode_shape

    @property
    def metric_names(self) -> list[str]:
        weights = {"contrast": self.settings.contrast_weight, "value": self.settings.value_weight}
        auxiliary_names = (name for name, weight in weights.items() if weight)
        loss_names = (*self.spaces.obs, "reward", "kl", *auxiliary_names, "actor", "critic")
        mode_metrics = () if self.settings.policy == "gaussian" else ("mode/entropy", "mode/usage")
        return [
            *(f"loss/{name}" for name in loss_names),
            *(f"grad_norm/{name}" for name in self._optimizers),
            *("imagined/reward", "imagined/value", "action/std", *mode_metrics),
        ]

    def init(self, key: Array) -> DreamerState:
        moments = self._normalizer.init()
        obs = {name: jnp.zeros((1, *shape)) for name, shape in self.spaces.obs.items()}
        obs = self._normalizer.normalize_observations(moments, obs)
        params = self._networks.init_params(key, obs)
        weights = Weights(params=params, moments=moments)
        return DreamerState(
            weights=weights,
            averaged_weights=weights,
            optimizers={name: self._optimizers[name].init(params[name]) for name in params},
            actor_delay=jnp.int32(self.settings.actor_delay),
        )

    def init_policy_state(self, batch_size: int) -> LatentState:
        return self._networks.model.get_initial_state(batch_size)

    def compress_observations(self, obs: Observations) -> Observations:
        return self._normalizer.compress_observations(obs)

    def act(
        self,
        weights: Weights,
        policy_state: LatentState,
        obs: Observations,
        previous_action: Array,
        first: Array,
        key: Array | None = None,
        greedy: Array | None = None,
    ) -> tuple[LatentState, Decision]:
        chex.assert_rank(first, 1)
        self._assert_shapes(obs, previous_action, batch_shape=first.shape)
        networks, params = self._networks, weights.params
        latent_noise, actor_key = jnp.zeros_like(policy_state.stoch), None
        if key is not None:
            latent_key, actor_key = jax.random.split(key)
            latent_noise = jax.random.normal(latent_key, latent_noise.shape)
        actor_noise = networks.actor.sample_noise(actor_key, first.shape)
        if greedy is not None:
            latent_noise, actor_noise = jax.tree.map(
                lambda noise: jax.vmap(jnp.where, (0, None, 0))(greedy, 0, noise),
                (latent_noise, actor_noise),
            )
        obs = self._normalizer.normalize_observations(weights.moments, obs)
        embedding = networks.apply_model(params, WorldModel.encode_observations, obs)
        latent, _ = networks.apply_model(
            params,
            WorldModel.observe_step,
            policy_state,
            previous_action,
            embedding,
            first,
            latent_noise,
        )
        return latent, networks.select_action(params, latent.features, actor_noise)

    def update(
        self, learner: DreamerState, batch: Batch, keys: Array
    ) -> UpdateResult[DreamerState, LatentState]:
        # The time steps of a sequence are correlated, so the moments use only the first.
        first_obs = {name: x[:, 0] for name, x in batch.obs.items()}
        moments = self._normalizer.update_moments(
            learner.weights.moments, first_obs, self._axis_name
        )
        params, is_settled = learner.weights.params, self._is_settled(learner)
        gradient_decay = jnp.where(is_settled, _SETTLED_GRADIENT_DECAY, 1)
        grads, metrics, latents = self.compute_gradients(
            Weights(params=params, moments=moments),
            batch,
            keys,
            gradient_decay=gradient_decay * self.settings.gradient_decay,
        )
        grads["actor"] = jax.tree.map(lambda g: g * (learner.actor_delay == 0), grads["actor"])

        lr_factors = self._compute_lr_factors(learner)
        next_params, optimizer_states = {}, {}
        for name, optimizer in self._optimizers.items():
            updates, optimizer_states[name] = optimizer.update(
                grads[name], learner.optimizers[name], params[name]
            )
            updates = optax.tree.scale(lr_factors[name], updates)
            next_params[name] = optax.apply_updates(params[name], updates)
            metrics[f"grad_norm/{name}"] = jnp.linalg.norm(ravel_pytree(grads[name])[0])
        actor_delay = jnp.maximum(learner.actor_delay - 1, 0)
        weights = Weights(params=next_params, moments=moments)
        averaged_weights = optax.incremental_update(
            weights, learner.averaged_weights, step_size=1 / self.settings.average_updates
        )
        next_learner = DreamerState(
            weights=weights,
            averaged_weights=cast(Weights, averaged_weights),
            optimizers=optimizer_states,
            actor_delay=actor_delay,
        )
        return UpdateResult(next_learner, metrics, latents)

    def compute_gradients(
        self, weights: Weights, batch: Batch, keys: Array, gradient_decay: Array | float = 1.0
    ) -> tuple[Params, Metrics, LatentState]:
        """Differentiates each network's loss.

        Args:
          weights: The weights at which to differentiate.
          batch: This device's sequences, [B, T, ...].
          keys: [B] PRNG keys, one per sequence.
          gradient_decay: The factor on the actor's gradient at each imagined transition.

        Returns:
          The gradients and the metrics, averaged over devices, and the posterior states [B, T].
        """
        chex.assert_shape([batch.first, batch.reward], (len(keys), None))
        chex.assert_equal_shape([batch.first, batch.reward])
        self._assert_shapes(batch.obs, batch.action, batch_shape=batch.first.shape)
        networks, settings, axis_name = self._networks, self.settings, self._axis_name
        noise = sample_update_noise(keys, batch.first.shape[1], networks.actor, settings)
        initial_state = batch.policy_state or self.init_policy_state(len(keys))
        batch = swap_leading_axes(batch.replace(policy_state=None))
        batch = batch.replace(
            obs=self._normalizer.normalize_observations(weights.moments, batch.obs)
        )
        with jax.named_scope("world_model"):
            model_grads, (latents, metrics) = jax.grad(compute_world_model_loss, has_aux=True)(
                {"model": weights.params["model"]},
                {"critic": weights.params["critic"]},
                batch,
                initial_state,
                noise.posterior,
                networks,
                settings,
                axis_name,
            )
        with jax.named_scope("imagination"):
            behavior_grads, behavior_metrics = compute_behavior_gradients(
                weights.params, latents, noise, gradient_decay, networks, settings, axis_name
            )
        grads, metrics = average_over_devices(
            (model_grads | behavior_grads, metrics | behavior_metrics), axis_name
        )
        return grads, metrics, swap_leading_axes(latents)

    def select_greedy_envs(self, learner: DreamerState, env_count: int) -> Array:
        # A greedy policy can stall in states that a noisy one leaves, so replay needs both.
        stride = self.settings.greedy_stride
        is_selected = jnp.arange(1, env_count + 1) % (stride or _SETTLED_GREEDY_STRIDE) == 0
        return is_selected if stride else is_selected & self._is_settled(learner)

    def predict_observations(
        self, weights: Weights, context: Observations, actions: Array
    ) -> Observations:
        apply_model, params = self._networks.apply_model, weights.params
        context = self._normalizer.normalize_observations(weights.moments, context)
        embeddings = apply_model(params, WorldModel.encode_observations, context)
        latent, latents = self.init_policy_state(1), []
        noise, first = jnp.zeros_like(latent.stoch), jnp.zeros(1, bool)
        for t, action in enumerate(actions[:, None]):
            if t < len(embeddings):
                latent, _ = apply_model(
                    params,
                    WorldModel.observe_step,
                    latent,
                    action,
                    embeddings[t, None],
                    first,
                    noise,
                )
            else:
                latent = apply_model(params, WorldModel.imagine_step, latent, action, noise)
            latents.append(latent)
        trajectory = jax.tree.map(lambda *steps: jnp.concatenate(steps), *latents)
        predictions = apply_model(params, WorldModel.decode_observations, trajectory, context)
        return self._normalizer.denormalize_observations(weights.moments, predictions)

    def _compute_lr_factors(self, learner: DreamerState) -> dict[str, Array | float]:
        """Returns the factor on each network's learning rate in the next update."""
        decay: Array | float = 1.0
        if self.settings.lr_decay_updates is not None:
            decay = 1 / (1 + _count_updates(learner) / self.settings.lr_decay_updates)
        return {
            "model": decay * jnp.where(self._is_settled(learner), _SETTLED_MODEL_LR_FACTOR, 1),
            "actor": decay * (learner.actor_delay == 0),
            "critic": decay,
        }

    def _is_settled(self, learner: DreamerState) -> Array:
        if self.settings.settle_updates is None:
            return jnp.array(False)
        return _count_updates(learner) >= self.settings.settle_updates

    def _assert_shapes(
        self, obs: Observations, action: Array, batch_shape: tuple[int, ...]
    ) -> None:
        chex.assert_shape(action, (*batch_shape, self.spaces.action_size))
        compressed_obs = self.compress_observations(obs)
        for name, mean in jax.eval_shape(self._normalizer.init).mean.items():
            chex.assert_shape(compressed_obs[name], (*batch_shape, *mean.shape))


def _count_updates(learner: DreamerState) -> Array:
    """Returns [] int32, the updates that the critic's optimizer has applied."""
    return optax.tree.get_all_with_path(learner.optimizers["critic"], "count")[0][1]
