"""Tests Muon on blocks against the singular value decomposition."""

import jax
import numpy as np
import pytest

from mjx_catpol.agent.optimizers import make_optimizer
from mjx_catpol.agent.settings import LearningSettings

BLOCK_SIZE = 8
LEARNING_RATE = 0.1


@pytest.fixture(scope="module")
def first_update():
    rng = np.random.default_rng(0)
    grads = {
        "convolution": {"kernel": rng.normal(size=(2, 2, 3, 5)), "bias": rng.normal(size=5)},
        "dense": {"kernel": rng.normal(size=(19, 11)), "scale": rng.normal(size=(2, 3))},
    }
    grads = jax.tree.map(np.float32, grads)
    settings = LearningSettings(muon_block=BLOCK_SIZE)
    optimizer = make_optimizer("muon", LEARNING_RATE, settings, np.float32)
    params = jax.tree.map(np.zeros_like, grads)
    update, _ = jax.jit(optimizer.update)(grads, optimizer.init(params), params)
    return grads, jax.device_get(update)


@pytest.mark.parametrize("layer", ["convolution", "dense"])
def test_block_muon_orthogonalizes_each_block(first_update, layer):
    gradient, update = (
        tree[layer]["kernel"].reshape(-1, tree[layer]["kernel"].shape[-1]) for tree in first_update
    )
    for row in range(0, len(gradient), BLOCK_SIZE):
        for column in range(0, gradient.shape[1], BLOCK_SIZE):
            block = np.s_[row : row + BLOCK_SIZE, column : column + BLOCK_SIZE]
            left, _, right = np.linalg.svd(gradient[block], full_matrices=False)
            projected = left.T @ update[block] @ right.T / (-0.2 * BLOCK_SIZE**0.5 * LEARNING_RATE)
            singular_values = np.diag(projected)
            np.testing.assert_allclose(projected, np.diag(singular_values), atol=1e-3)
            # The range of five Newton-Schulz steps with these coefficients.
            assert ((singular_values > 0.67) & (singular_values < 1.21)).all()


@pytest.mark.parametrize(("layer", "name"), [("convolution", "bias"), ("dense", "scale")])
def test_block_muon_applies_adam_to_other_parameters(first_update, layer, name):
    gradient, update = (tree[layer][name] for tree in first_update)
    np.testing.assert_allclose(update, -0.5 * LEARNING_RATE * np.sign(gradient), rtol=1e-4)
