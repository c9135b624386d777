"""The entry point of the tape back end. The batch axis, B, is always the last."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from mjx_catpol.compiler.cpu.executor import execute_tape
from mjx_catpol.compiler.cpu.schedule import Tape, schedule_graph
from mjx_catpol.compiler.graph import Graph, UnsupportedProgramError
from mjx_catpol.compiler.scalarize import Interpreter, get_dtype_name


def vmap_last[T](function: Callable[..., T]) -> Callable[..., T]:
    """Returns `function` vectorized over the last axis of its arguments and results."""
    return jax.vmap(function, in_axes=-1, out_axes=-1)


def compile_cpu_program[T](function: Callable[..., T]) -> Callable[..., T]:
    """Returns `vmap_last(function)`, as a tape if `function` is straight-line arithmetic."""

    @functools.cache
    def compile_signature(treedef: Any, *leaves: jax.ShapeDtypeStruct) -> Callable[..., T]:
        trace = jax.make_jaxpr(function, return_shape=True)
        jaxpr, abstract_results = trace(*treedef.unflatten(leaves))
        try:
            tape = build_tape(jaxpr)
        except UnsupportedProgramError:
            return vmap_last(function)

        def run_tape(*args: Any) -> T:
            result_leaves = execute_tape(tape, jax.tree.leaves(args))
            results = jax.tree.unflatten(jax.tree.structure(abstract_results), result_leaves)
            return jax.tree.map(lambda x, aval: x.astype(aval.dtype), results, abstract_results)

        return jax.jit(run_tape)

    def call_compiled(*args: Any) -> T:
        leaves, treedef = jax.tree.flatten(args)
        unbatched = (jax.ShapeDtypeStruct(np.shape(x)[:-1], x.dtype) for x in leaves)
        return compile_signature(treedef, *unbatched)(*args)

    return call_compiled


def build_tape(closed_jaxpr: Any) -> Tape:
    """Returns the tape of a function of one environment.

    Raises:
      UnsupportedProgramError: The function is not straight-line arithmetic.
    """
    if any(isinstance(x, jax.core.Tracer) for x in closed_jaxpr.consts):
        raise UnsupportedProgramError("it closes over a traced value")
    graph = Graph()
    inputs = [
        graph.get_elements(graph.make_buffer(get_dtype_name(aval.dtype), aval.size)).reshape(
            aval.shape
        )
        for aval in closed_jaxpr.in_avals
    ]
    return schedule_graph(graph, inputs, Interpreter(graph).evaluate_jaxpr(closed_jaxpr, inputs))
