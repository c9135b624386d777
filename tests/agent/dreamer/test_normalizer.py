"""Tests the normalization of observations."""

import jax
import numpy as np

from mjx_catpol import Config
from mjx_catpol.agent.dreamer.normalizer import Normalizer
from tests.helpers.agents import PIXEL_AND_STATE_SPACES


def test_patch_vision_average_pools_and_centers_frames():
    config = Config(preset="debug")
    normalizer = Normalizer(config, PIXEL_AND_STATE_SPACES)
    frames = np.random.default_rng(0).integers(0, 256, (6, 16, 16, 3), np.uint8)
    obs = jax.jit(lambda obs: normalizer.normalize_observations(normalizer.init(), obs))(
        {"pixels": frames}
    )
    expected = frames.reshape(-1, 8, 2, 8, 2, 3).mean((2, 4)) / 255 - 0.5
    np.testing.assert_allclose(obs["pixels"], config.pixel_scale * expected, atol=1e-5)
