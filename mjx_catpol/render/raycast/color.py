"""Packed colors: three 8-bit channels, 10 bits apart in one int32.

The two guard bits above each channel hold the carry of a sum, so one integer addition adds all
three channels.
"""

import functools
from collections.abc import Sequence

import numpy as np

from mjx_catpol.numerics import arrays as xp
from mjx_catpol.numerics.arrays import Array
from mjx_catpol.numerics.vectors import Vec3

_CHANNEL_SHIFTS = (0, 10, 20)
_PACKED_ONES = sum(1 << shift for shift in _CHANNEL_SHIFTS)
# An alpha such as 0.3 often blends to a tie between two 8-bit values. This bias exceeds float32's
# rounding error, so ties round up with or without fused multiply-adds.
_TIE_BIAS = 1e-3 / 255


def clamp_rgb(rgb: Vec3) -> Vec3:
    """Clamps each channel to [0, 1]."""
    return Vec3(*(xp.clip(channel, 0.0, 1.0) for channel in rgb))


def pack_rgb(rgb: Vec3) -> Array:
    """Clamps, quantizes and packs floating-point colors."""
    red, green, blue = (
        xp.round_to_int(channel * 255) << shift
        for channel, shift in zip(clamp_rgb(rgb), _CHANNEL_SHIFTS, strict=True)
    )
    return red | green | blue


def unpack_rgb(packed: Array) -> Vec3:
    """Returns the channels of packed colors, in [0, 1]."""
    channels = [(packed >> shift) & 255 for shift in _CHANNEL_SHIFTS]
    return Vec3(*map(xp.to_float, channels)) * (1 / 255)


def unpack_bytes(packed: Array) -> Array:
    """Converts packed colors [...] to uint8 [..., 3]."""
    return (packed[..., None] >> np.array(_CHANNEL_SHIFTS, np.int32)).astype(np.uint8)


def add_saturating(a: Array, b: Array) -> Array:
    """Adds packed colors, saturating each channel at 255."""
    total = a + b
    overflow = (total >> 8) & _PACKED_ONES
    return (total | overflow * 255) & (255 * _PACKED_ONES)


def sum_saturating(colors: Sequence[Array]) -> Array:
    """Sums one or more packed colors, saturating each channel at 255."""
    return functools.reduce(add_saturating, colors)


def blend_alpha(destination: Array, source: Array, alpha: Array) -> Array:
    """Composites the packed color `source` over `destination` with opacity `alpha`."""
    rgb = unpack_rgb(destination) * (1 - alpha) + unpack_rgb(source) * alpha
    return pack_rgb(rgb + Vec3(_TIE_BIAS, _TIE_BIAS, _TIE_BIAS))


def resolve_samples(samples: Array) -> Array:
    """Returns the rounded mean of packed colors [S, ...] over S, which is 1 or 4."""
    if len(samples) == 1:
        return samples[0]
    return ((xp.sum_leading_axis(samples) + 2 * _PACKED_ONES) >> 2) & (255 * _PACKED_ONES)
