"""Tests the convolutions against flax's, and the patch layout."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mjx_catpol.agent import layers
from tests.helpers.agents import KEY


@pytest.mark.parametrize(
    ("transpose", "kernel_size", "image_size"),
    [(False, 4, 14), (False, 4, 31), (True, 5, 1), (True, 5, 5), (True, 6, 13)],
)
def test_strided_conv_matches_flax(transpose, kernel_size, image_size):
    rng = np.random.default_rng(0)
    images = rng.standard_normal((3, image_size, image_size, 3), np.float32)
    reference_class = nn.ConvTranspose if transpose else nn.Conv
    reference = reference_class(5, (kernel_size, kernel_size), strides=(2, 2), padding="VALID")
    params = jax.tree.map(
        lambda x: 0.15 * rng.standard_normal(x.shape, np.float32),
        jax.eval_shape(reference.init, KEY, images),
    )

    def compute_gradients_and_output(module):
        def compute_loss(params, images):
            output = module.apply(params, images)
            return jnp.sin(output).sum(), output

        return jax.jit(jax.grad(compute_loss, (0, 1), has_aux=True))(params, images)

    expected = compute_gradients_and_output(reference)
    for native in (False, True):
        module = layers.StridedConv(5, kernel_size, transpose, native=native)
        actual = compute_gradients_and_output(module)
        chex.assert_trees_all_close(actual, expected, atol=1e-3, rtol=1e-4)


def test_convolution_stack_in_padded_blocks_matches_native(monkeypatch):
    monkeypatch.setattr(layers, "_IMAGES_PER_BLOCK", 2)

    class Stack(nn.Module):
        native: bool

        @nn.compact
        def __call__(self, x):
            stack = [
                layers.StridedConv(4, 4, transpose, native=self.native)
                for transpose in (False, True)
            ]
            return layers.apply_convolution_stack(stack, x)

    images = np.random.default_rng(0).standard_normal((5, 10, 10, 3), np.float32)
    params = jax.jit(Stack(native=True).init)(KEY, images)

    def compute_loss_and_gradients(native):
        def compute_loss(params, images):
            return jnp.sin(Stack(native).apply(params, images)).sum()

        return jax.jit(jax.value_and_grad(compute_loss, (0, 1)))(params, images)

    actual, expected = map(compute_loss_and_gradients, (False, True))
    chex.assert_trees_all_close(actual, expected, atol=1e-3, rtol=1e-4)


def test_patches_are_square_regions_and_invertible():
    image = np.arange(16 * 24 * 3).reshape(16, 24, 3)
    patches = layers.split_into_patches(image, 8)
    np.testing.assert_array_equal(patches[1, 2], image[8:, 16:].ravel())
    np.testing.assert_array_equal(layers.merge_patches(patches, 8), image)
