"""Dreamer v1's world model: encoder, recurrent state-space model (RSSM), decoder and reward."""

from functools import partial
from typing import Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import DTypeLike

from mjx_catpol.agent.dreamer.decoders import Decoder
from mjx_catpol.agent.dreamer.encoders import Encoder
from mjx_catpol.agent.layers import KERNEL_INIT, MLP, Activation
from mjx_catpol.agent.protocol import Observations
from mjx_catpol.agent.settings import ModelSettings

_MIN_STD = 0.1
_CODE_SIZE = 32


class LatentState(struct.PyTreeNode):
    """The RSSM's state s = (h, z).

    Attributes:
      deter: [..., D], the deterministic part h.
      stoch: [..., Z], the stochastic part z.
    """

    deter: Array
    stoch: Array

    @property
    def features(self) -> Array:
        """[..., F], the input of the decoder, the reward head, the actor and the critic."""
        return jnp.concatenate([self.stoch, self.deter], -1)


class DiagonalGaussian(struct.PyTreeNode):
    """A distribution over z, with `mean` and `std` of shape [..., Z]."""

    mean: Array
    std: Array

    @classmethod
    def from_output(cls, output: Array) -> Self:
        """Returns the distribution that a network's `output` [..., 2 * Z] parameterizes."""
        mean, raw_std = jnp.split(output, 2, -1)
        return cls(mean=mean, std=nn.softplus(raw_std) + _MIN_STD)

    def transform_noise(self, noise: Array) -> Array:
        """Returns the reparameterized sample for standard normal `noise` [..., Z]."""
        return self.mean + self.std * noise

    def compute_kl(self, other: Self) -> Array:
        """Returns KL(self || other) in nats, [...]."""
        std_ratio = self.std / other.std
        mean_distance = (self.mean - other.mean) / other.std
        return (0.5 * (std_ratio**2 + mean_distance**2 - 1) - jnp.log(std_ratio)).sum(-1)


class GRU(nn.Module):
    """`nn.GRUCell` in two matrix multiplications instead of six, with a float32 state."""

    dtype: DTypeLike

    @nn.compact
    def __call__(self, state: Array, inputs: Array) -> Array:
        def project_gates(x: Array, name: str) -> list[Array]:
            dense = nn.Dense(
                3 * state.shape[-1], dtype=self.dtype, kernel_init=KERNEL_INIT, name=name
            )
            return jnp.split(dense(x).astype(jnp.float32), 3, -1)

        reset_x, update_x, candidate_x = project_gates(inputs, "x")
        reset_h, update_h, candidate_h = project_gates(state, "h")
        update = nn.sigmoid(update_x + update_h)
        return update * state + (1 - update) * jnp.tanh(
            candidate_x + nn.sigmoid(reset_x + reset_h) * candidate_h
        )


class WorldModel(nn.Module):
    """The world model for one time step. Every array has the single batch axis B.

    Checkpoints store parameters under the attribute names in `setup`.
    """

    settings: ModelSettings
    dtype: DTypeLike
    native_convolutions: bool

    def setup(self) -> None:
        settings, dtype, units = self.settings, self.dtype, self.settings.hidden_units
        make_mlp = partial(MLP, layer_type=settings.layer, dtype=dtype)
        make_dense = partial(nn.Dense, kernel_init=KERNEL_INIT)
        self.encoder = Encoder(settings, dtype, self.native_convolutions)
        self.decoder = Decoder(settings, dtype, self.native_convolutions)
        head_size = 2 if settings.value_weight else 1
        self.reward_head = make_mlp(settings.head_units, layer_count=2, output_size=head_size)
        self.gru_input = make_mlp(units, layer_count=1)
        self.gru = GRU(dtype)
        self.prior_head = make_mlp(units, layer_count=1, output_size=2 * settings.stoch_size)
        # The posterior's hidden layer on [h, embedding] is split by input, so that the embedding's
        # term is computed for all time steps at once, outside the scan.
        self.posterior_obs = make_dense(units, use_bias=False, dtype=dtype)
        self.posterior_deter = make_dense(units, dtype=dtype)
        self.posterior_activation = Activation(settings.layer)
        self.posterior_head = make_dense(2 * settings.stoch_size, dtype=jnp.float32)
        self.code_predictor = make_mlp(units, layer_count=1, output_size=_CODE_SIZE)
        self.code_head = make_dense(_CODE_SIZE, dtype=jnp.float32)

    def __call__(self, obs: Observations, action: Array) -> None:
        """Calls every submodule, so that `init` creates all parameters."""
        latent, first = self.get_initial_state(len(action)), jnp.ones(len(action), bool)
        embedding = self.encode_observations(obs)
        latent, _ = self.observe_step(latent, action, embedding, first, noise=latent.stoch)
        self.compute_prior(latent.deter)
        self.predict_reward(latent.features)
        self.decode_observations(latent, obs)
        if self.settings.contrast_weight:
            self.compute_codes(latent.deter, embedding)

    @nn.nowrap
    def get_initial_state(self, batch_size: int) -> LatentState:
        """Returns the zero state that precedes an episode."""
        return LatentState(
            deter=jnp.zeros((batch_size, self.settings.deter_size)),
            stoch=jnp.zeros((batch_size, self.settings.stoch_size)),
        )

    def encode_observations(self, obs: Observations) -> Array:
        """Returns the embedding [B, hidden_units] of normalized observations."""
        return self.posterior_obs(self.encoder(obs))

    def observe_step(
        self, latent: LatentState, action: Array, embedding: Array, first: Array, noise: Array
    ) -> tuple[LatentState, DiagonalGaussian]:
        """Samples s[t] ~ q(s[t] | s[t - 1], a[t - 1], o[t]).

        Args:
          latent: s[t - 1].
          action: [B, A], a[t - 1].
          embedding: The result of `encode_observations` for o[t].
          first: [B] bool, whether o[t] starts an episode, which zeroes `latent` and `action`.
          noise: [B, Z] standard normal noise.

        Returns:
          s[t], and the posterior over its stochastic part.
        """
        latent, action = jax.tree.map(lambda x: jnp.where(first[:, None], 0, x), (latent, action))
        deter = self._advance_deter(latent, action)
        hidden = self.posterior_activation(self.posterior_deter(deter) + embedding)
        posterior = DiagonalGaussian.from_output(self.posterior_head(hidden))
        return LatentState(deter=deter, stoch=posterior.transform_noise(noise)), posterior

    def imagine_step(self, latent: LatentState, action: Array, noise: Array) -> LatentState:
        """Samples s[t] ~ p(s[t] | s[t - 1], a[t - 1]), with the arguments of `observe_step`."""
        deter = self._advance_deter(latent, action)
        return LatentState(deter=deter, stoch=self.compute_prior(deter).transform_noise(noise))

    def compute_prior(self, deter: Array) -> DiagonalGaussian:
        """Returns p(z | h) for `deter` [B, D]."""
        return DiagonalGaussian.from_output(self.prior_head(deter))

    def compute_codes(self, deter: Array, embedding: Array) -> tuple[Array, Array]:
        """Returns the code [B, C] that h[t] predicts for o[t], and that of o[t]'s `embedding`."""
        return self.code_predictor(deter), self.code_head(embedding)

    def predict_reward(self, features: Array) -> Array:
        """Returns the reward [B] for reaching the states with `features` [B, F]."""
        return self.reward_head(features)[..., 0]

    def predict_return(self, features: Array) -> Array:
        """Returns the return [B] that follows `features` [B, F] in replay, over `value_scale`."""
        return self.reward_head(features)[..., 1]

    def decode_observations(self, latent: LatentState, template: Observations) -> Observations:
        """Returns normalized observations with the keys and the trailing shapes of `template`."""
        return self.decoder(latent.features, template)

    def _advance_deter(self, latent: LatentState, action: Array) -> Array:
        return self.gru(latent.deter, self.gru_input(jnp.concatenate([latent.stoch, action], -1)))
