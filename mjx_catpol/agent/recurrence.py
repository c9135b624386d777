"""Recurrences over time, arranged for few kernel launches on an accelerator."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from mjx_catpol.agent.trees import merge_leading_axes


def scan_recurrent_cell[ParamsT, StateT, InputT, OutputT](
    cell: Callable[[ParamsT, StateT, InputT], tuple[StateT, OutputT]],
    params: ParamsT,
    initial_state: StateT,
    inputs: InputT,
    *,
    unroll: bool,
) -> tuple[StateT, OutputT]:
    """Applies `cell` at each time step, and returns all its states and outputs, [T, B, ...].

    Args:
      cell: Maps `(params, state, input)` to the next state and an output, for any batch size. It
        must treat the rows of the batch independently, and close over no traced value.
      params: The parameters, which all steps share.
      initial_state: [B, ...].
      inputs: [T, B, ...].
      unroll: Whether to unroll the steps, and to compute the gradient of `params` in one batch
        of T * B rows after them. That takes more arithmetic, but far fewer kernels than
        accumulating it at each step.
    """

    def run_steps(params: Any, state: Any, inputs: Any, offsets: Any = None) -> Any:
        def run_step(state: StateT, step_inputs: Any) -> tuple[StateT, Any]:
            step_input, offset = step_inputs
            result = cell(params, state, step_input)
            if offset is not None:
                result = jax.tree.map(jnp.add, result, offset)
            return result[0], (result, state)

        return jax.lax.scan(run_step, state, (inputs, offsets), unroll=unroll)[1]

    def compute_results(params: Any, state: Any, inputs: Any) -> Any:
        return run_steps(params, state, inputs)[0]

    def run_forward(params: Any, state: Any, inputs: Any) -> Any:
        # The gradient of a zero offset is the total gradient of the result that it is added to.
        abstract_results = jax.eval_shape(compute_results, params, state, inputs)
        offsets = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), abstract_results)
        results, pullback, previous_states = jax.vjp(
            lambda *arguments: run_steps(params, *arguments), state, inputs, offsets, has_aux=True
        )
        return results, (pullback, params, (previous_states, inputs))

    def run_backward(residuals: Any, result_grads: Any) -> Any:
        pullback, params, cell_arguments = residuals
        state_grads, input_grads, offset_grads = pullback(result_grads)
        _, params_pullback = jax.vjp(lambda p: cell(p, *merge_leading_axes(cell_arguments)), params)
        return *params_pullback(merge_leading_axes(offset_grads)), state_grads, input_grads

    if not unroll:
        return compute_results(params, initial_state, inputs)
    compute_with_batched_gradient = jax.custom_vjp(compute_results)
    compute_with_batched_gradient.defvjp(run_forward, run_backward)
    return compute_with_batched_gradient(params, initial_state, inputs)
