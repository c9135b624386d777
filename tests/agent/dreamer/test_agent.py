"""Tests acting and updating with the `debug` preset. The tests share their compiled programs."""

import dataclasses
import functools

import chex
import jax
import numpy as np
import optax
import pytest

from mjx_catpol import Config
from mjx_catpol.agent.dreamer.agent import DreamerAgent
from mjx_catpol.backend import CPU_BACKEND, make_accelerator_backend
from tests.helpers.agents import (
    KEY,
    PIXEL_AND_STATE_SPACES,
    compute_relative_error,
    concatenate_leaves,
    make_random_batch,
)
from tests.helpers.assertions import assert_trees_equal

CONFIG = Config(preset="debug")
AGENT = DreamerAgent(CONFIG, PIXEL_AND_STATE_SPACES, CPU_BACKEND)
init_learner = jax.jit(AGENT.init)
jitted_update = jax.jit(AGENT.update)
compute_gradients = jax.jit(AGENT.compute_gradients)


@functools.cache
def get_update_inputs():
    return make_random_batch(CONFIG, PIXEL_AND_STATE_SPACES)


def run_update(learner, **batch_fields):
    """Returns the result of one update on the host, with `batch_fields` replaced in the batch."""
    batch, keys = get_update_inputs()
    return jax.device_get(jitted_update(learner, batch.replace(**batch_fields), keys)[:2])


@pytest.fixture
def batch():
    return get_update_inputs()[0]


@functools.cache
def pretrain_learner():
    learner = init_learner(KEY)
    for _ in range(5):
        learner, _ = run_update(learner)
    return learner


@pytest.fixture
def learner():
    """A learner state after five updates, in which no layer is zero any longer."""
    return pretrain_learner()


def test_update_returns_declared_metrics_and_changes_every_parameter(learner):
    updated, metrics = run_update(learner)
    assert sorted(metrics) == sorted(AGENT.metric_names)
    is_changed = jax.tree.map(
        lambda before, after: (before != after).any(),
        learner.weights.params,
        updated.weights.params,
    )
    assert jax.tree.all(is_changed)


def test_mode_metrics_match_known_distribution(learner):
    # Four variables are deterministic, and four are uniform over two classes.
    logits = np.full((8, 8), -50, np.float32)
    logits[:, 0] = logits[4:, 1] = 0
    params = jax.tree.map(np.copy, learner.weights.params)
    output_layer = params["actor"]["params"]["mode_network"]["Dense_2"]
    output_layer["kernel"][:], output_layer["bias"][:] = 0, logits.ravel()
    _, metrics = run_update(learner.replace(weights=learner.weights.replace(params=params)))
    assert metrics["mode/entropy"] == pytest.approx(np.log(2) / 2, rel=1e-5)
    # The perplexities are 1 and 2. That of a sample of 48 is 1% lower in expectation.
    assert 1.46 < metrics["mode/usage"] <= 1.5


def test_averaged_weights_are_exponential_moving_average(learner):
    updated, _ = run_update(learner)

    def assert_increment(previous_average, average, weight):
        expected = 0.01 * (weight - previous_average)
        rounding_error = 2 * np.spacing(np.abs(average).max())
        assert np.abs(expected).max() > 10 * rounding_error  # A constant average must fail.
        np.testing.assert_allclose(
            average - previous_average, expected, rtol=1e-4, atol=rounding_error
        )

    jax.tree.map(
        assert_increment, learner.averaged_weights, updated.averaged_weights, updated.weights
    )


def test_gradient_decay_changes_only_actor_gradient(learner):
    (grads, metrics, _), (decayed_grads, decayed_metrics, _) = (
        compute_gradients(learner.weights, *get_update_inputs(), decay) for decay in (1.0, 0.5)
    )
    assert_trees_equal(decayed_metrics, metrics)
    norm = np.linalg.norm(concatenate_leaves(grads.pop("actor")))
    assert np.linalg.norm(concatenate_leaves(decayed_grads.pop("actor"))) < norm
    assert_trees_equal(decayed_grads, grads)


def test_actor_is_frozen_during_actor_delay():
    initial = init_learner(KEY)
    updated, _ = run_update(initial)
    assert_trees_equal(updated.weights.params["actor"], initial.weights.params["actor"])


def test_update_ignores_action_and_reward_of_first_step(learner, batch):
    first = np.zeros_like(batch.first)
    first[:, 3] = True

    def compute_perturbed_metrics(time):
        action, reward = batch.action.copy(), batch.reward.copy()
        action[:, time], reward[:, time] = 1, 50
        return run_update(learner, first=first, action=action, reward=reward)[1]

    _, metrics = run_update(learner, first=first)
    assert_trees_equal(compute_perturbed_metrics(3), metrics)
    assert compute_perturbed_metrics(2)["loss/reward"] != metrics["loss/reward"]


def test_act_resets_policy_state_on_first_step(learner, batch):
    obs, action = jax.tree.map(lambda x: x[:, 0], (batch.obs, batch.action))
    act = functools.partial(jax.jit(AGENT.act), learner.weights)
    first = np.ones(len(action), bool)
    latent, _ = act(AGENT.init_policy_state(len(action)), obs, 0 * action, first)
    assert_trees_equal(act(latent, obs, action, first)[0], latent)
    assert not np.array_equal(act(latent, obs, action, ~first)[0].deter, latent.deter)


@pytest.mark.parametrize("field", ["action", "reward"])
def test_update_rejects_batch_of_wrong_shape(learner, batch, field):
    with pytest.raises(AssertionError, match="shape"):
        run_update(learner, **{field: getattr(batch, field)[..., :1]})


def test_non_finite_gradient_is_skipped_and_counted(learner, batch):
    skipped, _ = run_update(learner, action=batch.action * np.nan)
    assert_trees_equal(skipped.weights.params, learner.weights.params)
    assert skipped.consecutive_skip_counts == [1, 1, 1]
    recovered, _ = run_update(skipped)
    assert recovered.consecutive_skip_counts == [0, 0, 0]
    assert np.isfinite(concatenate_leaves(recovered)).all()


def test_learning_rate_halves_after_lr_decay_updates(learner):
    def measure_step(update_count):
        critic_state = optax.tree.set(learner.optimizers["critic"], count=np.int32(update_count))
        edited = learner.replace(optimizers=learner.optimizers | {"critic": critic_state})
        before, after = (
            concatenate_leaves(x.weights.params["model"]) for x in (learner, run_update(edited)[0])
        )
        return np.linalg.norm(after - before)

    assert measure_step(0) == pytest.approx(2 * measure_step(CONFIG.lr_decay_updates), rel=1e-3)


def test_compressed_observations_give_same_update(learner, batch):
    obs = AGENT.compress_observations(batch.obs)
    assert (obs["pixels"].shape[2:], obs["pixels"].dtype) == ((8, 8, 3), np.float16)
    chex.assert_trees_all_close(run_update(learner, obs=obs)[1], run_update(learner)[1], rtol=1e-5)


def test_sequences_continue_from_batch_policy_state(learner, batch):
    keys = get_update_inputs()[1]
    stored_state = jax.tree.map(lambda x: x + 1, batch.policy_state)
    first = np.zeros_like(batch.first)
    first[0, 0] = True  # This sequence discards its stored state.
    from_zero, from_stored = (
        jitted_update(learner, batch.replace(first=first, policy_state=x), keys).policy_states.deter
        for x in (batch.policy_state, stored_state)
    )
    assert from_zero.shape == (CONFIG.batch_size, CONFIG.batch_length, CONFIG.deter_size)
    assert (from_zero == from_stored).all((1, 2)).tolist() == [True, False, False, False]


def test_unrolled_bfloat16_gradients_approximate_float32(learner):
    config = dataclasses.replace(CONFIG, precision="bfloat16")
    bfloat16_agent = DreamerAgent(config, PIXEL_AND_STATE_SPACES, make_accelerator_backend())
    arguments = (learner.weights, *get_update_inputs(), 1.0)
    expected_grads, expected_metrics, _ = compute_gradients(*arguments)
    grads, metrics, _ = jax.jit(bfloat16_agent.compute_gradients)(*arguments)
    for name in ("loss/pixels", "loss/state", "loss/reward", "loss/kl"):
        np.testing.assert_allclose(metrics[name], expected_metrics[name], rtol=0.02)
    for name in grads:
        assert 0 < compute_relative_error(grads[name], expected_grads[name]) < 0.2, name
    assert {grad.dtype for grad in jax.tree.leaves(grads)} == {np.dtype("float32")}
