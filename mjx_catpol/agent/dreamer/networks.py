"""Dreamer's three networks: world model, actor and critic."""

from collections.abc import Callable
from typing import Any, Concatenate, cast

import jax
import jax.numpy as jnp
from jax import Array

from mjx_catpol.agent.dreamer.world_model import WorldModel
from mjx_catpol.agent.layers import MLP
from mjx_catpol.agent.policy import CategoricalPolicy, Decision, GaussianPolicy, Policy, PolicyNoise
from mjx_catpol.agent.protocol import Observations
from mjx_catpol.agent.settings import AgentSettings
from mjx_catpol.agent.trees import merge_leading_axes
from mjx_catpol.backend import Backend

type Params = dict[str, Any]  # The flax variables of "model", "actor" and "critic".


class Networks:
    """The flax modules, and typed wrappers of their `apply` that take all three's `Params`."""

    def __init__(self, settings: AgentSettings, action_size: int, backend: Backend) -> None:
        precision = settings.precision
        dtype = jnp.dtype(backend.compute_dtype if precision == "auto" else precision)
        self.dtype, self.unrolls_time = dtype, backend.unrolls_time
        self.model = WorldModel(settings, dtype, backend.native_convolutions)
        self.actor = _make_actor(settings, action_size, dtype)
        self.critic = MLP(
            settings.head_units,
            layer_count=settings.critic_layers,
            output_size=1,
            layer_type=settings.layer,
            dtype=dtype,
            output_init=jax.nn.initializers.zeros,
        )
        self._value_scale = settings.value_scale

    def init_params(self, key: Array, obs: Observations) -> Params:
        """Returns initial parameters for normalized observations shaped as `obs` [1, ...]."""
        model_key, actor_key, critic_key = jax.random.split(key, 3)
        features = self.model.get_initial_state(1).features
        return {
            "model": self.model.init(model_key, obs, jnp.zeros((1, self.actor.action_size))),
            "actor": self.actor.init(actor_key, features),
            "critic": self.critic.init(critic_key, features),
        }

    def apply_model[**P, R](
        self,
        params: Params,
        method: Callable[Concatenate[WorldModel, P], R],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        """Returns the result of `method`, an unbound method of `WorldModel`."""
        apply: Callable[..., Any] = self.model.apply
        return apply(params["model"], *args, method=method, **kwargs)

    def select_action(self, params: Params, features: Array, noise: PolicyNoise) -> Decision:
        """Returns the actor's decision for `features` [..., F]."""
        decision = self.actor.apply(params["actor"], features, noise, method="select_action")
        return cast(Decision, decision)

    def predict_value(self, params: Params, features: Array) -> Array:
        """Returns the critic's values [H, K] for `features` [H, K, F]."""
        output = cast(Array, self.critic.apply(params["critic"], merge_leading_axes(features)))
        return self._value_scale * output.reshape(features.shape[:2])


def _make_actor(settings: AgentSettings, action_size: int, dtype: jnp.dtype) -> Policy:
    options: dict[str, Any] = {
        "units": settings.actor_units,
        "head": settings.action_head,
        "layer": settings.layer,
        "dtype": dtype,
    }
    if settings.policy == "gaussian":
        return GaussianPolicy(action_size, **options)
    return CategoricalPolicy(
        action_size,
        mode_variables=settings.mode_variables,
        mode_classes=settings.mode_classes,
        sampler=settings.policy,
        temperature=settings.temperature,
        **options,
    )
