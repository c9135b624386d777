"""Maps observations to the floats that the encoder reads and the decoder predicts."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from mjx_catpol.agent.protocol import Observations
from mjx_catpol.agent.settings import ModelSettings, Spaces
from mjx_catpol.agent.trees import average_over_devices

_MAX_PIXEL_VALUE = 255
_MIN_UPDATE_RATE = 1e-3  # The moments become moving averages, which track the data distribution.
_MIN_STATE_VARIANCE = 1e-3


class NormalizerState(struct.PyTreeNode):
    """Running moments of the observations.

    Attributes:
      mean: The mean of each observation, after downsampling.
      state_variance: [S], or None without a state observation.
      rate: [], the weight of the next batch: 1, 1/2, 1/3, ...
    """

    mean: Observations
    state_variance: Array | None
    rate: Array


class Normalizer:
    """Centers and scales observations. With `vision="patch"`, it first downsamples frames by 2."""

    def __init__(self, settings: ModelSettings, spaces: Spaces) -> None:
        self._settings, self._spaces = settings, spaces

    def init(self) -> NormalizerState:
        """Returns moments that center pixels on gray and leave states unchanged."""
        zeros = self.compress_observations(
            {name: jnp.zeros(shape) for name, shape in self._spaces.obs.items()}
        )
        mean = {
            name: jnp.full(x.shape, _MAX_PIXEL_VALUE / 2 if name == "pixels" else 0, jnp.float32)
            for name, x in zeros.items()
        }
        variance = jnp.ones_like(mean["state"]) if "state" in mean else None
        return NormalizerState(mean=mean, state_variance=variance, rate=jnp.float32(1))

    def normalize_observations(self, moments: NormalizerState, obs: Observations) -> Observations:
        """Returns `obs` [..., *shape] as centered and scaled float32."""
        scales = self._compute_scales(moments)
        obs = self.compress_observations(obs)
        return {name: (x - moments.mean[name]) * scales[name] for name, x in obs.items()}

    def denormalize_observations(self, moments: NormalizerState, obs: Observations) -> Observations:
        """Returns normalized `obs` in its original units, as floats and without upsampling."""
        scales = self._compute_scales(moments)
        return {name: x / scales[name] + moments.mean[name] for name, x in obs.items()}

    def update_moments(
        self, moments: NormalizerState, obs: Observations, axis_name: str | None
    ) -> NormalizerState:
        """Returns `moments` updated with `obs` [B, ...], which `axis_name` may shard."""
        if self._settings.scaling == "fixed":
            return moments

        def update_average(average: Array, samples: Array) -> Array:
            batch_mean = average_over_devices(samples.mean(0, jnp.float32), axis_name)
            updated = average + moments.rate * (batch_mean - average)
            return jnp.where(jnp.isfinite(updated), updated, average)

        mean = jax.tree.map(update_average, moments.mean, self.compress_observations(obs))
        variance = moments.state_variance
        if variance is not None:
            variance = update_average(variance, jnp.square(obs["state"] - mean["state"]))
        rate = jnp.maximum(moments.rate / (1 + moments.rate), _MIN_UPDATE_RATE)
        return NormalizerState(mean=mean, state_variance=variance, rate=rate)

    def _compute_scales(self, moments: NormalizerState) -> dict[str, Array | float]:
        scales: dict[str, Array | float] = {"pixels": self._settings.pixel_scale / _MAX_PIXEL_VALUE}
        if (variance := moments.state_variance) is not None:
            scales["state"] = jax.lax.rsqrt(jnp.maximum(variance, _MIN_STATE_VARIANCE))
        return scales

    def compress_observations(self, obs: Observations) -> Observations:
        """Returns `obs` with frames at the encoder's resolution, which they may already have."""
        is_downsampled = self._settings.vision == "patch" and "pixels" in obs
        if is_downsampled and obs["pixels"].shape[-3:] == self._spaces.obs["pixels"]:
            return {**obs, "pixels": _average_pool_2x2(obs["pixels"])}
        return obs


def _average_pool_2x2(frames: Array) -> Array:
    *batch_shape, height, width, channels = frames.shape
    row_pairs = frames.reshape(-1, 2, width * channels).astype(jnp.float32)
    column_pairs = (row_pairs[:, 0] + row_pairs[:, 1]).reshape(-1, 2 * channels)
    sums = column_pairs[:, :channels] + column_pairs[:, channels:]
    means = (sums / 4).astype(jnp.float16)  # Exact: quarters below 256 have 10 bits.
    return means.reshape(*batch_shape, height // 2, width // 2, channels)
