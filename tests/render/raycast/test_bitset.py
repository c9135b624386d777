"""Tests bitsets that span several words."""

import numpy as np

from mjx_catpol.render.raycast.bitset import count_bits, pack_bits, pop_lowest_bit


def test_pop_lowest_bit_yields_elements_in_ascending_order():
    elements = [0, 5, 31, 32, 69]
    bitset = [np.array([word]) for word in pack_bits(np.isin(np.arange(70), elements))]
    assert count_bits(bitset) == len(elements)
    for expected in [*elements, -1]:
        index, bitset = pop_lowest_bit(bitset)
        assert index == expected
