"""Tests the world model's distributions."""

import jax
import numpy as np
import pytest

from mjx_catpol.agent.dreamer.world_model import DiagonalGaussian


def test_kl_matches_closed_form():
    gaussian = DiagonalGaussian(mean=np.array([1.0, 0]), std=np.array([2.0, 1]))
    standard_normal = DiagonalGaussian(mean=np.zeros(2), std=np.ones(2))
    kl = jax.jit(DiagonalGaussian.compute_kl)(gaussian, standard_normal)
    assert float(kl) == pytest.approx(2 - np.log(2))
