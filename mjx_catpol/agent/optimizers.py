"""Optimizers that clip gradients and skip non-finite ones."""

from typing import Any, Literal

import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from mjx_catpol.agent import block_muon
from mjx_catpol.agent.settings import LearningSettings


def make_optimizer(
    algorithm: Literal["adam", "muon"],
    learning_rate: float,
    settings: LearningSettings,
    dtype: DTypeLike,
) -> optax.GradientTransformation:
    """Returns `algorithm`, preceded by clipping to the global norm `settings.grad_clip`.

    A non-finite gradient changes neither parameters nor moments, and increments the state's
    `notfinite_count`. Checkpoints store the state by its position in these chains.

    Args:
      algorithm: The update rule.
      learning_rate: Its constant learning rate.
      settings: The clipping norm and Muon's block size.
      dtype: The dtype in which Muon orthogonalizes blocks.
    """

    def guard_optimizer(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
        clipped = optax.chain(optax.clip_by_global_norm(settings.grad_clip), optimizer)
        return _skip_non_finite(clipped)

    if algorithm == "adam":
        # Flattening launches one kernel instead of one per parameter.
        return optax.flatten(guard_optimizer(optax.adam(learning_rate, eps=1e-7)))
    if settings.muon_block is None:
        return guard_optimizer(optax.contrib.muon(learning_rate, beta=0.9, consistent_rms=0.2))
    muon = optax.chain(block_muon.scale_by_block_muon(dtype), optax.scale(-learning_rate))
    return block_muon.apply_to_packed(guard_optimizer(muon), settings.muon_block)


def _skip_non_finite(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """`optax.apply_if_finite` without its conditional, whose predicate a GPU sends to the host."""

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, optax.OptState]:
        is_finite = jnp.isfinite(optax.tree.norm(grads))  # Clipping needs this norm anyway.
        updates, inner_state = optax.tree.where(
            is_finite,
            inner.update(grads, state.inner_state, params),
            (optax.tree.zeros_like(grads), state.inner_state),
        )
        return updates, optax.ApplyIfFiniteState(
            notfinite_count=jnp.where(is_finite, 0, state.notfinite_count + 1),
            last_finite=is_finite,
            total_notfinite=state.total_notfinite + ~is_finite,
            inner_state=inner_state,
        )

    return optax.GradientTransformation(optax.apply_if_finite(inner, 0).init, update)
