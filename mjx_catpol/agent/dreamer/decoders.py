"""Decoders from latent features to observations."""

from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from mjx_catpol.agent.layers import KERNEL_INIT, MLP, StridedConv, apply_convolution_stack
from mjx_catpol.agent.protocol import Observations
from mjx_catpol.agent.settings import ModelSettings

_LOG_SHARPNESS_SCALE = 5  # Lets the blobs' sizes learn as fast as their positions.


class Decoder(nn.Module):
    """Maps latent features [B, F] to normalized observations [B, ...]."""

    settings: ModelSettings
    dtype: DTypeLike
    native_convolutions: bool

    @nn.compact
    def __call__(self, features: Array, template: Observations) -> Observations:
        """Returns predictions with the keys and the trailing shapes of `template`."""
        predictions = {}
        if "pixels" in template and self.settings.vision == "conv":
            predictions["pixels"] = self._decode_with_convolutions(features)
        elif "pixels" in template:
            predictions["pixels"] = self._decode_blobs(features, template["pixels"].shape[1:])
        if "state" in template:
            predictions["state"] = MLP(
                self.settings.head_units,
                layer_count=2,
                output_size=template["state"].shape[-1],
                layer_type=self.settings.layer,
                dtype=self.dtype,
            )(features)
        return predictions

    def _decode_with_convolutions(self, features: Array) -> Array:
        channels = self.settings.channels
        make_convolution = partial(
            StridedConv, transpose=True, dtype=self.dtype, native=self.native_convolutions
        )
        x = nn.Dense(32 * channels, dtype=self.dtype, kernel_init=KERNEL_INIT)(features)
        layer_sizes = ((4 * channels, 5), (2 * channels, 5), (channels, 6), (3, 6))
        layers = [make_convolution(*sizes) for sizes in layer_sizes]
        return apply_convolution_stack(layers, x[:, None, None])

    def _decode_blobs(self, features: Array, image_shape: tuple[int, ...]) -> Array:
        """Sums Gaussian blobs of learned color and size, with linear positions and intensities.

        To move an object, the latent state must then encode its coordinates, in which dynamics
        are simple. A dense decoder permits arbitrary codes, which take far longer to predict.
        """
        height, width, channels = image_shape
        blob_count, batch_size = self.settings.blobs, len(features)
        outputs = nn.Dense(3 * blob_count, kernel_init=nn.initializers.normal(0.03))(features)
        y, x, intensity = outputs.reshape(batch_size, 3, blob_count, 1).swapaxes(0, 1)
        # Checkpoints store the names "sharpness" and "colour".
        log_sharpness = self.param("sharpness", nn.initializers.constant(0.3), (2, blob_count, 1))
        sharpness = jnp.exp(_LOG_SHARPNESS_SCALE * log_sharpness)
        color = self.param("colour", nn.initializers.normal(0.3), (blob_count, 1, channels))
        # A blob is separable: the outer product of a vertical and a horizontal profile.
        vertical = _evaluate_gaussian((jnp.linspace(-1, 1, height) - y) * sharpness[0])
        vertical = vertical * (1 + intensity)
        horizontal = _evaluate_gaussian((jnp.linspace(-1, 1, width) - x) * sharpness[1])
        # Channels before columns make the backward pass reduce over contiguous rows.
        horizontal = (horizontal[:, :, None] * color.mT).reshape(batch_size, blob_count, -1)
        frames = jnp.einsum("bky,bkx->byx", vertical, horizontal)
        return frames.reshape(batch_size, height, channels, width).mT


def _evaluate_gaussian(x: Array) -> Array:
    return jnp.exp(-jnp.square(x))
