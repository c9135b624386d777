"""Tests the program that the loop lowers to for CUDA. `four_devices.py` covers a sharded mesh."""

import math
import re

import pytest

from mjx_catpol import Config
from mjx_catpol.backend import make_accelerator_backend
from mjx_catpol.compiler.kernel.cuda import CUSTOM_CALL_TARGET
from mjx_catpol.train import memory
from tests.helpers.agents import lower_loop_for_cuda

# 4 encoder layers to act. To update, 8 layers forward, 8 kernel gradients, and 7 input gradients,
# since the frames need none.
PAPER_CONVOLUTION_COUNT = 4 + 8 + 8 + 7


@pytest.mark.parametrize(
    ("preset", "compute_capability", "convolution_count"),
    [("gpu", (8, 0), 0), ("paper", None, PAPER_CONVOLUTION_COUNT)],
    ids=["gpu", "paper"],
)
def test_loop_lowers_for_cuda(preset, compute_capability, convolution_count):
    text = lower_loop_for_cuda(Config(preset=preset), make_accelerator_backend(compute_capability))
    assert (CUSTOM_CALL_TARGET in text) == (compute_capability is not None)
    assert not re.search(r"callback|stablehlo\.(infeed|outfeed|send|recv)|lapack", text)
    assert re.search(r"tf\.aliasing_output|jax\.buffer_donor", text)
    convolutions = re.findall(r"stablehlo\.convolution.*", text)
    assert ["xbf16>" in line for line in convolutions] == [True] * convolution_count
    assert re.search(r"stablehlo\.dot_general.*xbf16>", text)
    for scope in ("physics", "drawing", "acting", "replay", "world_model", "imagination"):
        assert re.search(rf'loc\("[^"]*\b{scope}\b', text), scope


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["gpu", "paper"])
def test_arrays_stay_under_two_gigabytes_with_8192_walkers(preset, monkeypatch):
    monkeypatch.setattr(memory, "can_cache_frames", lambda *_: False)
    config = Config(env="walker_walk", preset=preset, batch_envs=8192)
    text = lower_loop_for_cuda(config, make_accelerator_backend())
    tensor_types = set(re.findall(r"tensor<([\dx]+)x[a-z]+(\d+)>", text))
    byte_counts = [
        math.prod(map(int, shape.split("x"))) * int(bits) / 8 for shape, bits in tensor_types
    ]
    assert 8192 * 64 * 64 * 3 <= max(byte_counts) < 2e9
