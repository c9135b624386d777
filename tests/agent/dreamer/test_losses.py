"""Tests the auxiliary losses and the clipping of action gradients against worked examples."""

import jax
import numpy as np
import scipy.special

from mjx_catpol.agent.dreamer.imagination import clip_to_rms_norm
from mjx_catpol.agent.dreamer.model_loss import compute_contrastive_loss, compute_return_loss
from mjx_catpol.agent.protocol import Batch
from mjx_catpol.agent.settings import AgentSettings


def test_contrastive_loss_is_cross_entropy_of_gaussian_densities():
    prediction, code = np.random.default_rng(0).normal(size=(2, 7, 3))
    log_densities = -0.5 * np.square(prediction[:, None] - code).sum(-1)
    expected = -np.diag(scipy.special.log_softmax(log_densities, axis=1))
    actual = jax.jit(compute_contrastive_loss, static_argnums=2)(prediction, code, None)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_return_loss_matches_worked_example_and_omits_resets():
    settings = AgentSettings(discount=0.5, return_lambda=1.0, value_scale=2.0)
    reward = np.array([[2.0, 1], [4, 1], [99, 1]])
    value = np.array([[99.0, 1], [99, 1], [8, 1]])
    first = np.array([[False, False], [False, True], [False, False]])
    batch = Batch(obs={}, action=None, reward=reward, first=first)
    loss = jax.jit(compute_return_loss, static_argnums=3)(np.ones((3, 2)), value, batch, settings)
    # The first sequence's returns are 6 and 8, so its targets are 3 and 4.
    np.testing.assert_allclose(loss.reshape(3, 2), [[2, 0], [4.5, 0], [0, 0]])


def test_clip_to_rms_norm_shortens_only_outliers():
    vectors = np.array([[0.0, 0], [1, 0], [0, -1], [7, 7]])  # The RMS norm is 5.
    clipped = jax.jit(clip_to_rms_norm, static_argnums=(1, 2))(vectors, 2**0.5, None)
    np.testing.assert_allclose(clipped, [[0, 0], [1, 0], [0, -1], [5, 5]], rtol=1e-6)
