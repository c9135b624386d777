"""The entry point of the kernel back end: a JAX primitive that is compiled when it is lowered.

Until then it holds the jaxpr of one thread, so a kernel that calls another can inline it.
"""

import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax.interpreters import batching, mlir

from mjx_catpol.compiler.graph import UnsupportedProgramError
from mjx_catpol.compiler.kernel import cuda, host
from mjx_catpol.compiler.kernel.executable import Executable, KernelError
from mjx_catpol.compiler.kernel.interpreter import KERNEL_PRIMITIVE_NAME
from mjx_catpol.compiler.kernel.program import build_program, pack_leaves, unpack_leaves
from mjx_catpol.compiler.kernel.verification import verify_executable

type Target = Literal["cuda", "host"]

_recordings: list[list[Executable]] = []


def compile_kernel(
    function: Callable[..., Any],
    *,
    name: str,
    target: Target,
    grid_shape: tuple[int, ...] = (),
    fallback: Callable[..., Any] | None = None,
    fast_math: bool = False,
    prefers_mosaic: bool = False,
    is_checked: bool = True,
) -> Callable[..., Any]:
    """Returns a function of one example that is a single kernel under any nesting of `vmap`.

    If `function` has no scalar form, or the kernel cannot be compiled or fails its check on a local
    GPU, a `RuntimeWarning` names the cause and XLA runs `fallback`.

    Args:
      function: What one thread computes from the example's arguments. If there is a grid, its first
        argument is the thread's index in it, a tuple of int32 scalars.
      name: A C identifier, for profiles and warnings.
      target: The kind of device.
      grid_shape: Each example has a thread for each element of this shape, and each result has it
        as its leading axes.
      fallback: The result under `vmap`, computed in another way. The default vectorizes `function`,
        and is also used if that takes typed PRNG keys or closes over traced values.
      fast_math: Whether a GPU may approximate transcendental functions and flush subnormal numbers.
      prefers_mosaic: Whether Mosaic GPU compiles the kernel instead of NVRTC, if it can.
      is_checked: If false, the caller checks the kernel on inputs of its own and replaces it: there
        is no check and no fallback, and lowering raises `KernelError` if compilation fails.
    """

    def call_kernel(*args: Any) -> Any:
        leaves, in_tree = jax.tree.flatten(args)
        index = (np.int32(0),) * len(grid_shape)
        trace = jax.make_jaxpr(function, return_shape=True)
        # A thread's values are not typed as varying over the axes of an enclosing `shard_map`.
        args = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type), args
        )
        closed_jaxpr, abstract_results = trace(index, *args) if grid_shape else trace(*args)
        closed_jaxpr, operands = _make_operands_explicit(closed_jaxpr, index, leaves)

        def run_fallback(*leaves: jax.Array) -> list[jax.Array]:
            assert fallback
            return jax.tree.leaves(fallback(*jax.tree.unflatten(in_tree, leaves)))

        kernel = _Kernel(
            closed_jaxpr=closed_jaxpr,
            name=name,
            target=target,
            grid_shape=tuple(grid_shape),
            fallback=run_fallback if fallback and operands is leaves else None,
            fast_math=fast_math,
            prefers_mosaic=prefers_mosaic,
            is_checked=is_checked,
        )
        results = _kernel_p.bind(*operands, kernel=kernel, batch_ndim=0)
        # Under `shard_map`, the results vary over each mesh axis that an operand varies over.
        if axis_names := {name for x in operands for name in jax.typeof(x).mat.varying}:
            results = jax.lax.pcast(results, tuple(sorted(axis_names)), to="varying")
        return jax.tree.unflatten(jax.tree.structure(abstract_results), results)

    return jax.jit(call_kernel)


def _make_operands_explicit(
    closed_jaxpr: Any, index: tuple[Any, ...], leaves: list[jax.Array]
) -> tuple[Any, list[jax.Array]]:
    """Returns an equivalent jaxpr and its operands, with no traced constants and no typed keys."""

    def is_key(x: jax.Array) -> bool:
        return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)

    consts = dict(enumerate(closed_jaxpr.consts))
    traced = {i: x for i, x in consts.items() if isinstance(x, jax.core.Tracer) or is_key(x)}
    originals = [*traced.values(), *leaves]
    if not traced and not any(map(is_key, leaves)):
        return closed_jaxpr, leaves

    def evaluate_jaxpr(index: tuple[jax.Array, ...], operands: list[jax.Array]) -> list[jax.Array]:
        values = [
            jax.random.wrap_key_data(x, impl=jax.random.key_impl(original))
            if is_key(original)
            else x
            for x, original in zip(operands, originals, strict=True)
        ]
        all_consts = consts | dict(zip(traced, values, strict=False))
        return jax.core.eval_jaxpr(
            closed_jaxpr.jaxpr, [*all_consts.values()], *index, *values[len(traced) :]
        )

    operands = [jax.random.key_data(x) if is_key(x) else x for x in originals]
    return jax.make_jaxpr(evaluate_jaxpr)(index, operands), operands


@contextlib.contextmanager
def record_kernels() -> Iterator[list[Executable]]:
    """Yields a list, to which each kernel that is lowered inside the context is appended."""
    _recordings.append([])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Kernel:
    """The arguments of `compile_kernel`, for one signature and on flat lists of leaves."""

    closed_jaxpr: Any
    name: str
    target: Target
    grid_shape: tuple[int, ...]
    fallback: Callable[..., list[jax.Array]] | None
    fast_math: bool
    prefers_mosaic: bool
    is_checked: bool

    def __repr__(self) -> str:
        return self.name

    def warn_of_fallback(self, cause: Exception) -> None:
        if not self.is_checked:
            raise KernelError(f"the {self.name} kernel cannot be compiled: {cause}") from cause
        message = f"the {self.name} kernel is replaced by plain XLA, which is much slower: {cause}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)

    @functools.cached_property
    def executable(self) -> Executable | None:
        """The compiled and verified kernel, or None after a warning."""
        try:
            if self.prefers_mosaic:
                from mjx_catpol.compiler.kernel import mosaic  # Slow to import.

                with contextlib.suppress(UnsupportedProgramError):
                    return mosaic.build_executable(self.name, self.closed_jaxpr)
            program = build_program(self.closed_jaxpr, self.grid_shape)
            build = cuda.build_executable if self.target == "cuda" else host.build_executable
            executable = build(self.name, program, self.fast_math)
            if self.is_checked:
                verify_executable(executable)
        except (UnsupportedProgramError, KernelError) as error:
            self.warn_of_fallback(error)
            return None
        return executable

    def evaluate_with_vmap(self, batch_ndim: int, *leaves: jax.Array) -> list[jax.Array]:
        """Returns the results for `leaves` with `batch_ndim` leading axes, without a kernel."""

        def evaluate_example(*leaves: jax.Array) -> list[jax.Array]:
            def evaluate_thread(*index: jax.Array) -> list[jax.Array]:
                return jax.extend.core.jaxpr_as_fun(self.closed_jaxpr)(*index, *leaves)

            indices = jnp.indices(self.grid_shape, jnp.int32)
            return _repeat_vmap(evaluate_thread, len(self.grid_shape))(*indices)

        return _repeat_vmap(evaluate_example, batch_ndim)(*leaves)

    def launch_batch(self, batch_ndim: int, *leaves: jax.Array) -> list[jax.Array]:
        """Returns the results for `leaves` with `batch_ndim` leading axes."""
        batch_shape = leaves[0].shape[:batch_ndim] if batch_ndim else ()
        batch_size, avals = math.prod(batch_shape), self.closed_jaxpr.out_avals
        if not batch_size or not (self.executable or self.fallback):
            return self.evaluate_with_vmap(batch_ndim, *leaves)
        leaves = tuple(x.reshape(batch_size, *x.shape[batch_ndim:]) for x in leaves)
        if self.executable:
            for recording in _recordings:
                recording.append(self.executable)
            outputs = self.executable(pack_leaves(leaves), batch_size)
            results = unpack_leaves(outputs, avals, (batch_size, *self.grid_shape))
        elif self.fallback:
            results = self.fallback(*leaves)
        return [
            jnp.asarray(x, aval.dtype).reshape(batch_shape + x.shape[1:])
            for x, aval in zip(results, avals, strict=True)
        ]


def _repeat_vmap(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    return _repeat_vmap(jax.vmap(function), count - 1) if count else function


def _launch_kernel(*leaves: jax.Array, kernel: _Kernel, batch_ndim: int) -> list[jax.Array]:
    return kernel.launch_batch(batch_ndim, *leaves)


def _launch_eagerly(*leaves: jax.Array, **params: Any) -> list[jax.Array]:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_kernel_p.bind, **params))(*leaves)


def _get_result_types(*avals: Any, kernel: _Kernel, batch_ndim: int) -> list[Any]:
    shape = (avals[0].shape[:batch_ndim] if batch_ndim else ()) + kernel.grid_shape
    return [
        jax.core.ShapedArray(shape + aval.shape, aval.dtype)
        for aval in kernel.closed_jaxpr.out_avals
    ]


def _add_batch_axis(
    leaves: Sequence[jax.Array], axes: Sequence[int | None], *, kernel: _Kernel, batch_ndim: int
) -> tuple[list[jax.Array], list[int]]:
    pairs = list(zip(leaves, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    leaves = [
        jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in pairs
    ]
    results = _kernel_p.bind(*leaves, kernel=kernel, batch_ndim=batch_ndim + 1)
    return results, [0] * len(results)


_kernel_p = jax.extend.core.Primitive(KERNEL_PRIMITIVE_NAME)
_kernel_p.multiple_results = True
_kernel_p.def_impl(_launch_eagerly)
_kernel_p.def_abstract_eval(_get_result_types)
batching.primitive_batchers[_kernel_p] = _add_batch_axis
mlir.register_lowering(_kernel_p, mlir.lower_fun(_launch_kernel, multiple_results=True))
