"""The paper's two-stage policy and its Gaussian baseline, as standalone flax modules.

Equation 2 of "Categorical Policies" (arXiv 2508.13922):

    b ~ Categorical(F_b(s))          the mode: N variables of M classes
    a ~ DiagonalGaussian(F_a(b))     the action, conditioned on the mode alone

Example:

    policy = CategoricalPolicy(action_size=6)
    params = policy.init(key, state)
    policy.apply(params, state, key).action  # a sample, differentiable in `params`
    policy.apply(params, state).action       # greedy: the most probable mode's mean action
"""

import math
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.lax import stop_gradient
from jax.typing import DTypeLike

from mjx_catpol.agent.layers import MLP, LayerType

__all__ = [
    "CategoricalPolicy",
    "Decision",
    "GaussianPolicy",
    "Policy",
    "PolicyNoise",
    "apply_straight_through",
]

# The "tanh" head is Dreamer v1's, whose standard deviation starts at 5.
_TANH_MEAN_LIMIT = 5
_TANH_STD_SHIFT = math.log(math.expm1(5.0))
_TANH_MIN_STD = 1e-4
_CLIP_MIN_STD = 0.1
_CLIP_SATURATION_THRESHOLD = 1.5  # Beyond it, the gradient of tanh is too small to recover.


class PolicyNoise(struct.PyTreeNode):
    """The noise of a decision. Zeros select the greedy action.

    Attributes:
      gumbel: [..., N, M] standard Gumbel noise, for the mode.
      normal: [..., A] standard normal noise, for the action.
    """

    gumbel: Array
    normal: Array


class Decision(struct.PyTreeNode):
    """An action and the distributions it was sampled from. The Gaussian baseline has N = 0.

    Attributes:
      action: [..., A] in [-1, 1].
      mode: [..., N, M] one-hot.
      logits: [..., N, M] log-probabilities of the classes.
      sample: [..., A], the Gaussian sample before it is squashed or clipped.
      mean: [..., A], the mean of the Gaussian.
      std: [..., A], the standard deviation of the Gaussian.
      saturation: [...], a penalty on saturated means, to add to the loss; 0 for the "tanh" head.
    """

    action: Array
    mode: Array
    logits: Array
    sample: Array
    mean: Array
    std: Array
    saturation: Array

    @property
    def mode_entropy(self) -> Array:
        """[...] entropy of the mode in nats, summed over its variables."""
        return -(jnp.exp(self.logits) * self.logits).sum((-2, -1))

    @property
    def action_entropy(self) -> Array:
        """[...] entropy in nats of the Gaussian, before it is squashed or clipped."""
        return (jnp.log(self.std) + 0.5 * math.log(2 * math.pi * math.e)).sum(-1)


class Policy(nn.Module):
    """The base of both policies: their calling convention and their Gaussian action head.

    Attributes:
      action_size: The number A of action dimensions.
      units: The width of each hidden layer.
      head: "tanh" squashes a wide Gaussian, as Dreamer v1 does; "clip" clips a narrow one.
      layer: The nonlinearity of the hidden layers.
      dtype: The dtype in which the hidden layers compute.
    """

    action_size: int
    units: int = 300
    head: Literal["tanh", "clip"] = "tanh"
    layer: LayerType = "elu"
    dtype: DTypeLike = jnp.float32

    def __call__(self, state: Array, key: Array | None = None) -> Decision:
        """Returns a sample for `state` [..., features], or the greedy action without a `key`."""
        return self.select_action(state, self.sample_noise(key, state.shape[:-1]))

    def select_action(self, state: Array, noise: PolicyNoise) -> Decision:
        """Returns the decision for `state` [..., features] under presampled `noise` [...].

        Sampling the noise of all steps at once is much faster than sampling inside a scan.
        """
        raise NotImplementedError

    @property
    def mode_shape(self) -> tuple[int, int]:
        """(N, M)."""
        return (0, 1)

    @nn.nowrap
    def sample_noise(self, key: Array | None, batch_shape: tuple[int, ...]) -> PolicyNoise:
        """Returns the noise of `batch_shape` decisions, or zeros without a `key`."""
        mode_shape = (*batch_shape, *self.mode_shape)
        action_shape = (*batch_shape, self.action_size)
        if key is None:
            return PolicyNoise(gumbel=jnp.zeros(mode_shape), normal=jnp.zeros(action_shape))
        mode_key, action_key = jax.random.split(key)
        return PolicyNoise(
            gumbel=jax.random.gumbel(mode_key, mode_shape),
            normal=jax.random.normal(action_key, action_shape),
        )

    @nn.nowrap
    def _make_network(self, layer_count: int, output_size: int) -> MLP:
        _validate_choice("head", self.head, ("tanh", "clip"))
        _validate_choice("layer", self.layer, ("elu", "rms_silu"))
        return MLP(self.units, layer_count, output_size, layer_type=self.layer, dtype=self.dtype)

    @nn.nowrap
    def _sample_action(self, output: Array, normal: Array, mode: Array, logits: Array) -> Decision:
        """Samples a bounded action from the Gaussian that `output` [..., 2 * A] parameterizes."""
        raw_mean, raw_std = jnp.split(output, 2, -1)
        if self.head == "tanh":
            mean = _TANH_MEAN_LIMIT * jnp.tanh(raw_mean / _TANH_MEAN_LIMIT)
            std = nn.softplus(raw_std + _TANH_STD_SHIFT) + _TANH_MIN_STD
            sample = mean + std * normal
            action, saturation = jnp.tanh(sample), jnp.zeros(mean.shape[:-1])
        else:
            mean = jnp.tanh(raw_mean)
            std = _CLIP_MIN_STD + (1 - _CLIP_MIN_STD) * nn.sigmoid(raw_std)
            sample = mean + std * normal
            action = apply_straight_through(jnp.clip(sample, -1, 1), sample)
            saturation = jnp.square(nn.relu(jnp.abs(raw_mean) - _CLIP_SATURATION_THRESHOLD)).sum(-1)
        return Decision(
            action=action,
            mode=mode,
            logits=logits,
            sample=sample,
            mean=mean,
            std=std,
            saturation=saturation,
        )


class CategoricalPolicy(Policy):
    """Equation 2 of the paper. It also has the attributes of `Policy`.

    Attributes:
      mode_variables: The number N of categorical variables.
      mode_classes: The number M of classes of each variable.
      sampler: The gradient estimator: straight-through ("ste") or Gumbel-Softmax ("gumbel").
      temperature: The temperature of the Gumbel-Softmax.
    """

    mode_variables: int = 8
    mode_classes: int = 8
    sampler: Literal["ste", "gumbel"] = "ste"
    temperature: float = 2.0

    def setup(self) -> None:
        _validate_choice("sampler", self.sampler, ("ste", "gumbel"))
        self.mode_network = self._make_network(2, math.prod(self.mode_shape))  # F_b
        self.action_network = self._make_network(2, 2 * self.action_size)  # F_a

    def select_action(self, state: Array, noise: PolicyNoise) -> Decision:
        batch_shape = state.shape[:-1]
        # b ~ Categorical(F_b(s))
        logits = nn.log_softmax(self.mode_network(state).reshape(*batch_shape, *self.mode_shape))
        mode = self._sample_mode(logits, noise.gumbel)
        # a ~ DiagonalGaussian(F_a(b))
        output = self.action_network(mode.reshape(*batch_shape, math.prod(self.mode_shape)))
        return self._sample_action(output, noise.normal, mode=mode, logits=logits)

    @property
    def mode_shape(self) -> tuple[int, int]:
        return (self.mode_variables, self.mode_classes)

    @nn.nowrap
    def _sample_mode(self, logits: Array, gumbel: Array) -> Array:
        """Returns an exact one-hot sample. The samplers differ only in its gradient."""
        one_hot = nn.one_hot(jnp.argmax(logits + gumbel, -1), self.mode_classes)
        if self.sampler == "ste":
            return apply_straight_through(one_hot, jnp.exp(logits))
        relaxed_sample = nn.softmax((logits + gumbel) / self.temperature)  # Equation 1.
        return apply_straight_through(one_hot, relaxed_sample)


class GaussianPolicy(Policy):
    """The paper's unimodal baseline, a ~ DiagonalGaussian(F(s)). `Policy` lists its attributes."""

    def setup(self) -> None:
        self.action_network = self._make_network(3, 2 * self.action_size)

    def select_action(self, state: Array, noise: PolicyNoise) -> Decision:
        empty_mode = jnp.zeros_like(noise.gumbel)
        output = self.action_network(state)
        return self._sample_action(output, noise.normal, mode=empty_mode, logits=empty_mode)


def apply_straight_through(value: Array, surrogate: Array) -> Array:
    """Returns exactly `value`, with the gradient of `surrogate`."""
    return stop_gradient(value) + (surrogate - stop_gradient(surrogate))


def _validate_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
