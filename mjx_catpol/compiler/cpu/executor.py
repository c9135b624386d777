"""Executes a tape in one XLA loop. A register is a row with a lane for each environment."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from mjx_catpol.compiler.cpu.schedule import Tape
from mjx_catpol.compiler.operations import COMPARISONS, MATH_FUNCTIONS


def _make_comparison(compare: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return lambda a, b, on_true, on_false: jnp.where(compare(a, b), on_true, on_false)


_OPCODES: dict[str, Callable[..., jax.Array]] = {
    **{name: _make_comparison(getattr(jnp, ufunc.__name__)) for name, ufunc in COMPARISONS.items()},
    **{name: getattr(jax.lax, name) for name in MATH_FUNCTIONS},
    "round": jnp.rint,
    "fma": lambda a, b, c: a * b + c,
}


def execute_tape(tape: Tape, arguments: Sequence[jax.Array]) -> list[jax.Array]:
    """Returns the results [..., B] of `tape` for `arguments` [..., B]."""
    batch_size, dtype = arguments[0].shape[-1], jnp.zeros(()).dtype
    width = tape.source_registers.shape[-1]
    source_registers = jnp.asarray(tape.source_registers)
    source_signs = jnp.asarray(tape.source_signs, dtype)

    def read_registers(registers: jax.Array, indices: ArrayLike, signs: ArrayLike) -> jax.Array:
        rows = registers.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return rows * jnp.asarray(signs, dtype)[..., None]

    def compute_bundle(
        opcode: str, operand_count: int, capacity: int, registers: jax.Array, bundle: jax.Array
    ) -> jax.Array:
        indices, signs = source_registers[bundle, :, :capacity], source_signs[bundle, :, :capacity]
        operands = [read_registers(registers, indices[i], signs[i]) for i in range(operand_count)]
        return jnp.pad(_OPCODES[opcode](*operands), [(0, width - capacity), (0, 0)])

    def execute_bundle(bundle: jax.Array, registers: jax.Array) -> jax.Array:
        branches = [functools.partial(compute_bundle, *operation) for operation in tape.operations]
        branch_index = jnp.asarray(tape.operation_indices)[bundle]
        results = jax.lax.switch(branch_index, branches, registers, bundle)
        target = jnp.asarray(tape.target_registers)[bundle]
        return jax.lax.dynamic_update_slice_in_dim(registers, results, target, 0)

    constants = jnp.asarray(tape.constants, dtype)[:, None]
    preloaded = [jnp.broadcast_to(constants, (len(constants), batch_size))]
    preloaded += [arguments[i].reshape(-1, batch_size).astype(dtype) for i in tape.input_indices]
    scratch = jnp.zeros((tape.register_count - sum(map(len, preloaded)), batch_size), dtype)
    registers = jnp.concatenate([*preloaded, scratch])
    if bundle_count := len(tape.target_registers):
        registers = jax.lax.fori_loop(0, bundle_count, execute_bundle, registers)
    return [read_registers(registers, indices, signs) for indices, signs in tape.outputs]
