"""Tests the properties of equation 2, on the policy modules alone."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from mjx_catpol import CategoricalPolicy
from mjx_catpol.agent.policy import GaussianPolicy
from tests.helpers.agents import KEY

STATE_SIZE = 5
parametrize_sampler = pytest.mark.parametrize("sampler", ["ste", "gumbel"])


@functools.cache
def init_params(policy):
    return jax.device_get(jax.jit(policy.init)(KEY, np.zeros(STATE_SIZE, np.float32)))


def make_policy(policy_class=CategoricalPolicy, action_size=2, **options):
    """Returns a policy and its parameters, which do not depend on the sampler or the head."""
    shape_options = {name: options[name] for name in options.keys() - {"sampler", "head"}}
    params = init_params(policy_class(action_size, units=32, **shape_options))
    return policy_class(action_size, units=32, **options), params


def apply_policy(policy, params, state, key=None):
    return jax.device_get(jax.jit(policy.apply)(params, state, key))


def sample_states(*batch_shape):
    return np.random.default_rng(0).standard_normal((*batch_shape, STATE_SIZE), np.float32)


@parametrize_sampler
@pytest.mark.parametrize(("variable_count", "class_count"), [(8, 8), (1, 64), (3, 5)])
def test_mode_is_exactly_one_hot(sampler, variable_count, class_count):
    policy, params = make_policy(
        sampler=sampler, mode_variables=variable_count, mode_classes=class_count
    )
    mode = apply_policy(policy, params, 10 * sample_states(7, 50), KEY).mode
    assert mode.shape == (7, 50, variable_count, class_count)
    assert set(np.unique(mode)) == {0, 1}
    assert (mode.sum(-1) == 1).all()


@parametrize_sampler
def test_mode_frequencies_match_probabilities(sampler):
    sample_count = 20_000
    states = np.full((sample_count, STATE_SIZE), 1.5)
    decision = apply_policy(*make_policy(sampler=sampler), states, KEY)
    probability = np.exp(decision.logits[0])
    assert probability.max() > 0.3  # Near a uniform distribution, a wrong temperature would pass.
    standard_error = np.sqrt(probability * (1 - probability) / sample_count)
    assert (np.abs(decision.mode.mean(0) - probability) / standard_error).max() < 4.5


@parametrize_sampler
def test_action_gradient_reaches_mode_network(sampler):
    policy, params = make_policy(sampler=sampler)

    def sum_actions(params, key):
        return policy.apply(params, sample_states(64), key).action.sum()

    grads = jax.jit(jax.grad(sum_actions))(params, KEY)["params"]["mode_network"]
    assert all(np.abs(grad).max() > 0 for grad in jax.tree.leaves(grads))


@parametrize_sampler
def test_mode_jacobian_equals_jacobian_of_relaxation(sampler):
    policy, params = make_policy(sampler=sampler)

    def compute_mode_and_relaxation(state, key):
        noise = policy.sample_noise(key, ())
        decision = policy.apply(params, state, noise, method="select_action")
        logits = decision.logits if sampler == "ste" else (decision.logits + noise.gumbel) / 2
        return decision.mode, jax.nn.softmax(logits)

    actual, expected = jax.jit(jax.jacobian(compute_mode_and_relaxation))(np.ones(STATE_SIZE), KEY)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_action_depends_on_state_only_through_mode():
    policy, params = make_policy(mode_variables=2, mode_classes=3)
    decision = apply_policy(policy, params, 3 * sample_states(500), KEY)
    modes, mode_indices = np.unique(decision.mode.reshape(500, -1), axis=0, return_inverse=True)
    gaussians = np.concatenate([decision.mean, decision.std], -1)
    assert len(modes) == 9
    for index in range(9):
        assert np.ptp(gaussians[mode_indices == index], axis=0).max() < 1e-6
    assert len(np.unique(gaussians.round(3), axis=0)) >= 9


def test_greedy_action_is_mean_of_most_probable_mode():
    decision = apply_policy(*make_policy(), sample_states(20))
    np.testing.assert_array_equal(decision.mode.argmax(-1), decision.logits.argmax(-1))
    np.testing.assert_allclose(decision.action, np.tanh(decision.mean), atol=1e-6)


def fit_bimodal_target(policy_class, **options):
    """Returns actions after minimizing the Wasserstein distance to point masses at -0.7 and 0.7."""
    policy, params = make_policy(policy_class, action_size=1, head="clip", **options)
    step_count = 1500
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, step_count))

    def compute_distance(params, key):
        action = policy.apply(params, jnp.ones((128, STATE_SIZE)), key).action[:, 0]
        return jnp.abs(jnp.sort(action) - np.repeat([-0.7, 0.7], 64)).mean()

    def run_update(carry, key):
        params, optimizer_state = carry
        grads = jax.grad(compute_distance)(params, key)
        updates, optimizer_state = optimizer.update(grads, optimizer_state)
        return (optax.apply_updates(params, updates), optimizer_state), None

    @jax.jit
    def train_and_sample(params, key):
        keys = jax.random.split(key, step_count)
        (params, _), _ = jax.lax.scan(run_update, (params, optimizer.init(params)), keys)
        return policy.apply(params, jnp.ones((4000, STATE_SIZE)), key).action

    return np.asarray(train_and_sample(params, KEY))


@pytest.mark.optimized
@parametrize_sampler
def test_categorical_policy_fits_bimodal_target(sampler):
    action = fit_bimodal_target(CategoricalPolicy, sampler=sampler)
    assert (np.abs(action - 0.7) < 0.3).mean() > 0.35
    assert (np.abs(action + 0.7) < 0.3).mean() > 0.35
    assert (np.abs(action) < 0.35).mean() < 0.08


@pytest.mark.optimized
def test_gaussian_policy_cannot_fit_bimodal_target():
    assert (np.abs(fit_bimodal_target(GaussianPolicy)) < 0.35).mean() > 0.2


@pytest.mark.parametrize("policy_class", [CategoricalPolicy, GaussianPolicy])
@pytest.mark.parametrize("head", ["tanh", "clip"])
def test_extreme_inputs_give_bounded_actions_and_finite_gradients(policy_class, head):
    policy, params = make_policy(policy_class, head=head)
    states = sample_states(8) * np.logspace(-6, 8, 8)[:, None]

    def compute_loss(params, states, key):
        decision = policy.apply(params, states, key)
        regularizers = decision.mode_entropy + decision.action_entropy + decision.saturation
        return decision.action.sum() + regularizers.sum(), decision.action

    params = jax.tree.map(lambda x: 10 * x, params)
    grads, action = jax.jit(jax.grad(compute_loss, has_aux=True))(params, states, KEY)
    assert np.abs(action).max() <= 1
    assert all(np.isfinite(grad).all() for grad in jax.tree.leaves(grads))


@pytest.mark.parametrize("option", ["sampler", "head", "layer"])
def test_policy_rejects_unknown_option(option):
    with pytest.raises(ValueError, match=option):
        init_params(CategoricalPolicy(action_size=2, **{option: "other"}))
