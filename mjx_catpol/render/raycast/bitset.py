"""Batched bitsets. A bitset is a list of int32 arrays: bit i of word w is element 32 w + i."""

import numpy as np

from mjx_catpol.numerics import arrays as xp
from mjx_catpol.numerics.arrays import Array

Bitset = list[Array]

WORD_SIZE = 32


def pack_bits(mask: np.ndarray) -> Bitset:
    """Returns the constant bitset of the boolean vector `mask`."""
    padded = np.pad(mask, (0, -len(mask) % WORD_SIZE))
    return list(np.packbits(padded, bitorder="little").view("<i4"))


def count_bits(bitset: Bitset) -> Array:
    """Returns the population count of each bitset."""
    return sum(map(_count_word_bits, bitset))


def pop_lowest_bit(bitset: Bitset) -> tuple[Array, Bitset]:
    """Returns the index of each bitset's lowest set bit (-1 if none), and the remaining bits."""
    index: Array = np.int32(-1)
    remaining = []
    for word_index, word in enumerate(bitset):
        has_lowest_bit = (index < 0) & (word != 0)
        bit_index = word_index * WORD_SIZE + _count_trailing_zeros(word)
        index = xp.where(has_lowest_bit, bit_index, index)
        remaining.append(xp.where(has_lowest_bit, word & (word - 1), word))
    return index, remaining


def _count_trailing_zeros(word: Array) -> Array:
    return _count_word_bits(~word & (word - 1))


def _count_word_bits(word: Array) -> Array:
    return xp.to_int(xp.bitwise_count(word.astype(np.uint32)))
