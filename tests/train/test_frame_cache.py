"""Tests that the frame cache changes no result, and that the records suffice to rebuild it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mjx_catpol import Config
from mjx_catpol.backend import CPU_BACKEND
from mjx_catpol.train import memory
from mjx_catpol.train.factories import make_mesh
from tests.helpers.assertions import assert_trees_equal
from tests.helpers.toy_envs import DelayedRewardEnv, make_toy_loop, run_chunk

SETTINGS = {"obs": "pixels", "replay_steps": 400, "prefill_steps": 80, "horizon": 2}
STEP_COUNT = 600  # Replay wraps.


class PixelEnv(DelayedRewardEnv):
    """Renders the observation of `DelayedRewardEnv` as a pattern that differs in every pixel."""

    obs_keys, image_shape = ("pixels",), (8, 8, 3)

    def observe(self, record):
        levels = jnp.resize(127 + 127 * record[:-1], self.image_shape).astype(jnp.uint8)
        return {"pixels": levels + np.arange(192, dtype=np.uint8).reshape(self.image_shape)}


def train_toy_loop():
    loop = make_toy_loop(PixelEnv(), **SETTINGS)
    state, completed = run_chunk(loop, loop.init_state(np.uint32(0)), STEP_COUNT)
    assert completed.updates > 4
    return loop, jax.device_get(state)


train_cached_loop = functools.cache(train_toy_loop)


def test_results_equal_those_without_cache(monkeypatch):
    _, cached_state = train_cached_loop()
    monkeypatch.setattr(memory, "can_cache_frames", lambda *_: False)
    _, state = train_toy_loop()
    assert state.frames is None
    assert cached_state.frames.shape == (8, 50, 4 * 4 * 3)
    assert_trees_equal(cached_state.replace(frames=None), state)


def test_restore_cache_rebuilds_every_frame():
    loop, state = train_cached_loop()
    assert len(np.unique(state.frames.reshape(400, -1), axis=0)) > 300
    assert_trees_equal(loop.restore_cache(state.replace(frames=None)), state)


@pytest.mark.parametrize(("available_bytes", "expected"), [(3000, True), (2999, False)])
def test_cache_takes_at_most_a_third_of_memory(monkeypatch, available_bytes, expected):
    monkeypatch.setattr(memory, "get_available_bytes", lambda *_: available_bytes)
    config = Config(preset="debug", batch_envs=2, replay_steps=400, action_repeat=4)  # 100 rows
    mesh = make_mesh(config, CPU_BACKEND)
    frame = jax.ShapeDtypeStruct((5,), np.float16)
    assert memory.can_cache_frames(config, frame, mesh, CPU_BACKEND) == expected
