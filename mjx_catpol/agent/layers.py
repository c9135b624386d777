"""Dense networks, and strided convolutions that are fast on every backend.

Flax derives parameter names from these class names, so checkpoints depend on them.
"""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from mjx_catpol.numerics.batching import map_in_blocks

type LayerType = Literal["elu", "rms_silu"]

KERNEL_INIT = nn.initializers.glorot_uniform()  # As in Dreamer.
_DIMENSION_NUMBERS = ("NHWC", "HWIO", "NHWC")
_IMAGES_PER_BLOCK = 50


class Activation(nn.Module):
    """The nonlinearity of a hidden layer: ELU, or RMS normalization followed by SiLU."""

    layer_type: LayerType

    @nn.compact
    def __call__(self, x: Array) -> Array:
        if self.layer_type == "elu":
            return nn.elu(x)
        return nn.silu(nn.RMSNorm(epsilon=1e-4, dtype=x.dtype)(x))


class MLP(nn.Module):
    """A multilayer perceptron over the last axis.

    Attributes:
      units: The width of each hidden layer.
      layer_count: The number of hidden layers.
      output_size: The width of the float32 linear output layer, or None for no such layer.
      layer_type: The nonlinearity of the hidden layers.
      dtype: The dtype in which the hidden layers compute.
      output_init: The initializer of the output layer's kernel.
    """

    units: int
    layer_count: int
    output_size: int | None = None
    layer_type: LayerType = "elu"
    dtype: DTypeLike = jnp.float32
    output_init: nn.initializers.Initializer = KERNEL_INIT

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for _ in range(self.layer_count):
            x = nn.Dense(self.units, dtype=self.dtype, kernel_init=KERNEL_INIT)(x)
            x = Activation(self.layer_type)(x)
        if self.output_size is None:
            return x
        # bfloat16 has 8 significant bits, so it would round a value near 200 to an integer.
        return nn.Dense(self.output_size, dtype=jnp.float32, kernel_init=self.output_init)(x)


class StridedConv(nn.Module):
    """An unpadded convolution of stride 2 over [B, height, width, channels], or its transpose.

    Its parameters are those of `nn.Conv` and `nn.ConvTranspose`.

    Attributes:
      channels: The number of output channels.
      kernel_size: The height and width of the kernel. It must be even unless `transpose`.
      transpose: Whether the convolution is transposed.
      dtype: The dtype of the computation and the output.
      native: Whether to use XLA's convolution, whose gradients are slow on a CPU, instead of
        matrix multiplications.
    """

    channels: int
    kernel_size: int
    transpose: bool = False
    dtype: DTypeLike = jnp.float32
    native: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (self.kernel_size, self.kernel_size, x.shape[-1], self.channels)
        kernel = self.param("kernel", KERNEL_INIT, shape, jnp.float32).astype(self.dtype)
        bias = self.param("bias", nn.initializers.zeros, (self.channels,), jnp.float32)
        x = x.astype(self.dtype)
        if self.native:
            convolve = jax.lax.conv_transpose if self.transpose else jax.lax.conv_general_dilated
            y = convolve(x, kernel, (2, 2), "VALID", dimension_numbers=_DIMENSION_NUMBERS)
        elif self.transpose:
            y = _convolve_transposed_by_matmul(x, kernel)
        else:
            y = _convolve_by_matmul(x, kernel)
        return y + bias.astype(self.dtype)


def apply_convolution_stack(layers: Sequence[StridedConv], x: Array) -> Array:
    """Applies `layers` to [B, height, width, channels], with a ReLU between each two.

    Matrix multiplications run on blocks of images, which keeps their windows in the cache. The
    backward pass stores only each layer's input, and recomputes the windows from it.
    """
    use_blocks = not (layers[0].native or layers[0].is_initializing())

    def apply_layer(index: int, x: Array) -> Array:
        return layers[index](nn.relu(x) if index else x)

    def apply_layers(x: Array) -> Array:
        for index in range(len(layers)):
            function = partial(apply_layer, index)
            x = (jax.checkpoint(function) if use_blocks else function)(x)
        return x

    return map_in_blocks(apply_layers, x, _IMAGES_PER_BLOCK) if use_blocks else apply_layers(x)


def split_into_patches(images: Array, size: int) -> Array:
    """Maps [..., height, width, C] to [..., height / size, width / size, size * size * C]."""
    *batch_shape, height, width, channels = images.shape
    x = images.reshape(*batch_shape, height // size, size, width // size, size * channels)
    return x.swapaxes(-3, -2).reshape(*batch_shape, height // size, width // size, -1)


def merge_patches(patches: Array, size: int) -> Array:
    """Inverts `split_into_patches`."""
    *batch_shape, row_count, column_count, _ = patches.shape
    x = patches.reshape(*batch_shape, row_count, column_count, size, -1).swapaxes(-3, -2)
    return x.reshape(*batch_shape, row_count * size, column_count * size, -1)


def _convolve_by_matmul(images: Array, kernel: Array) -> Array:
    """Applies im2col to 2x2 patches, on which the stride is 1 and windows are plain slices."""
    taps, channels = kernel.shape[0] // 2, kernel.shape[-1]
    row_count, column_count = images.shape[1] // 2, images.shape[2] // 2
    kernel = kernel.reshape(taps, 2, taps, 2, -1).swapaxes(1, 2).reshape(-1, channels)

    patches = split_into_patches(images[:, : 2 * row_count, : 2 * column_count], 2)
    windows = [
        patches[:, i : row_count - taps + 1 + i, j : column_count - taps + 1 + j]
        for i in range(taps)
        for j in range(taps)
    ]
    return _multiply_last_axis(jnp.concatenate(windows, -1), kernel)


def _convolve_transposed_by_matmul(images: Array, kernel: Array) -> Array:
    """Applies overlap-add: each input pixel contributes to taps x taps output patches of 2x2."""
    size, _, input_channels, _ = kernel.shape
    kernel = kernel[::-1, ::-1].transpose(2, 0, 1, 3)
    if images.shape[1:3] == (1, 1):  # A single pixel has no overlap.
        output = _multiply_last_axis(images, kernel.reshape(input_channels, -1))
        return output.reshape(len(images), size, size, -1)
    taps, padding = (size + 1) // 2, size % 2
    kernel = jnp.pad(kernel, ((0, 0), (0, padding), (0, padding), (0, 0)))
    # [taps, taps, input_channels, 4 * output_channels]
    kernel = split_into_patches(kernel, 2).transpose(1, 2, 0, 3)
    tap_matrices = {(i, j): kernel[i, j] for i in range(taps) for j in range(taps)}

    terms = [
        jnp.pad(
            _multiply_last_axis(images, matrix),
            ((0, 0), (i, taps - 1 - i), (j, taps - 1 - j), (0, 0)),
        )
        for (i, j), matrix in tap_matrices.items()
    ]
    output = merge_patches(sum(terms[1:], terms[0]), 2)
    return output[:, : output.shape[1] - padding, : output.shape[2] - padding]


def _multiply_last_axis(x: Array, matrix: Array) -> Array:
    return (x.reshape(-1, x.shape[-1]) @ matrix).reshape(*x.shape[:-1], -1)
