"""Encoders from observations to an embedding."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from mjx_catpol.agent.layers import MLP, StridedConv, apply_convolution_stack, split_into_patches
from mjx_catpol.agent.protocol import Observations
from mjx_catpol.agent.settings import ModelSettings

_PATCH_SIZE = 4  # In pixels of the downsampled frame.


class Encoder(nn.Module):
    """Maps normalized observations [B, ...] to the concatenation [B, E] of their embeddings."""

    settings: ModelSettings
    dtype: DTypeLike
    native_convolutions: bool

    @nn.compact
    def __call__(self, obs: Observations) -> Array:
        embeddings = []
        if "pixels" in obs and self.settings.vision == "conv":
            embeddings.append(self._encode_with_convolutions(obs["pixels"]))
        elif "pixels" in obs:
            embeddings.append(self._encode_patches(obs["pixels"]))
        if "state" in obs:
            embeddings.append(self._encode_vectors(obs["state"]))
        return jnp.concatenate(embeddings, -1)

    def _encode_with_convolutions(self, frames: Array) -> Array:
        layers = [
            StridedConv(
                channels=multiplier * self.settings.channels,
                kernel_size=4,
                dtype=self.dtype,
                native=self.native_convolutions,
            )
            for multiplier in (1, 2, 4, 8)
        ]
        return nn.relu(apply_convolution_stack(layers, frames)).reshape(len(frames), -1)

    def _encode_patches(self, frames: Array) -> Array:
        patches = split_into_patches(frames, _PATCH_SIZE)
        projection = nn.Dense(self.settings.channels, dtype=self.dtype)
        embeddings = nn.silu(projection(patches.reshape(-1, patches.shape[-1])))
        return self._encode_vectors(embeddings.reshape(len(frames), -1))

    def _encode_vectors(self, vectors: Array) -> Array:
        units, layer_type = self.settings.head_units, self.settings.layer
        return MLP(units, layer_count=2, layer_type=layer_type, dtype=self.dtype)(vectors)
