"""Tests that the `paper` preset has the paper's architecture and hyperparameters."""

import jax
import numpy as np
import pytest

from mjx_catpol import Config
from mjx_catpol.agent.factory import make_agent
from mjx_catpol.agent.settings import Spaces
from mjx_catpol.backend import CPU_BACKEND
from tests.helpers.agents import KEY, make_random_batch

WALKER_SPACES = Spaces(obs={"pixels": (64, 64, 3)}, action_size=6)


def get_abstract_params(**settings):
    agent = make_agent(Config(preset="paper", **settings), WALKER_SPACES, CPU_BACKEND)
    return jax.eval_shape(agent.init, KEY).weights.params


def get_kernel_shapes(params):
    return [x.shape for path, x in jax.tree.leaves_with_path(params) if path[-1].key == "kernel"]


def test_paper_preset_layer_sizes():
    params = get_abstract_params()
    model, actor = params["model"]["params"], params["actor"]["params"]
    assert {name: get_kernel_shapes(module) for name, module in model.items()} == {
        "encoder": [(4, 4, 3, 32), (4, 4, 32, 64), (4, 4, 64, 128), (4, 4, 128, 256)],
        "decoder": [(230, 1024), (5, 5, 1024, 128), (5, 5, 128, 64), (6, 6, 64, 32), (6, 6, 32, 3)],
        "gru_input": [(36, 200)],
        "gru": [(200, 600), (200, 600)],
        "prior_head": [(200, 200), (200, 60)],
        "posterior_deter": [(200, 200)],
        "posterior_obs": [(1024, 200)],
        "posterior_head": [(200, 60)],
        "reward_head": [(230, 400), (400, 400), (400, 1)],
    }
    assert get_kernel_shapes(params["critic"]) == [(230, 400), (400, 400), (400, 400), (400, 1)]
    assert get_kernel_shapes(actor["mode_network"]) == [(230, 300), (300, 300), (300, 64)]
    assert get_kernel_shapes(actor["action_network"]) == [(64, 300), (300, 300), (300, 12)]
    gaussian_actor = get_abstract_params(policy="gaussian")["actor"]
    assert get_kernel_shapes(gaussian_actor) == [(230, 300), (300, 300), (300, 300), (300, 12)]


def test_paper_preset_hyperparameters():
    expected = {
        **{"steps": 10**7, "train_every": 8, "action_repeat": 2, "replay_steps": 10**7},
        **{"prefill_steps": 5000, "prefill_hold": 0, "pretrain_updates": 100, "actor_delay": 0},
        **{"batch_size": 50, "batch_length": 50, "horizon": 15, "imagine_stride": 1},
        **{"discount": 0.99, "return_lambda": 0.95, "entropy_bonus": 0, "value_scale": 1},
        **{"model_lr": 6e-4, "actor_lr": 8e-5, "critic_lr": 8e-5, "grad_clip": 100},
        **{"prior_weight": 1, "posterior_weight": 1, "free_nats": 3, "reward_weight": 1},
        **{"layer": "elu", "scaling": "fixed", "pixel_scale": 1, "image_size": 64},
        **{"policy": "ste", "temperature": 2, "action_head": "tanh", "explore_noise": 0.3},
        **{"model_optimizer": "adam", "average_updates": 1, "vision": "conv"},
        **{"settle_updates": None, "lr_decay_updates": None, "greedy_stride": None},
        **{"contrast_weight": 0, "value_weight": 0, "sequence_start": "zero"},
        "replay_recency": 1,
        **{"gradient_decay": 1, "action_grad_clip": None, "behavior_optimizer": "adam"},
    }
    config = Config(preset="paper")
    assert {name: getattr(config, name) for name in expected} == expected


@pytest.mark.optimized
@pytest.mark.high_memory
def test_paper_preset_first_update_has_expected_metrics():
    config = Config(preset="paper")
    agent = make_agent(config, WALKER_SPACES, CPU_BACKEND)
    learner = jax.jit(agent.init)(KEY)
    metrics = jax.jit(agent.update)(learner, *make_random_batch(config, WALKER_SPACES)).metrics
    assert all(np.isfinite(value) for value in metrics.values())
    # Uniform noise has variance 1/12, and the loss is half the sum over a frame.
    assert metrics["loss/pixels"] == pytest.approx(64 * 64 * 3 / 24, rel=0.05)
    assert metrics["action/std"] == pytest.approx(5, rel=0.2)
    assert metrics["grad_norm/model"] > 0
    assert metrics["grad_norm/actor"] > 0
