"""A kernel computes the same results as `vmap`.

Tests run the generated source on the host, built by its C compiler. Those marked `gpu` run it on
a GPU.
"""

import functools
import re
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mjx_catpol.compiler import compile_kernel
from mjx_catpol.compiler.kernel import codegen, cuda, host, verification
from mjx_catpol.compiler.operations import MATH_FUNCTIONS

pytestmark = pytest.mark.filterwarnings("error:the .* kernel is replaced")

TEXTURE = np.random.default_rng(0).integers(2**31, size=(3, 40_000), dtype=np.int32)
TABLE = np.arange(24.0, dtype=np.float32).reshape(8, 3) ** 2


def to_index(x, count):
    """Returns an int32 that is often in [0, count), and sometimes on either side."""
    return (count / 2 + x * count / 2).astype(jnp.int32)


def call_math_functions(x, y):
    a, b = jnp.abs(x) / 5, 1 + y * y  # In the domain of every function.
    binary = ("div", "rem", "pow", "atan2", "min", "max")
    unary = sorted(set(MATH_FUNCTIONS) - {*binary, "round", "acosh"})
    results = [getattr(jax.lax, name)(a, b) for name in binary]
    results += [getattr(jax.lax, name)(a) for name in unary]
    return results, jnp.arccosh(b + 1), jnp.round(3 * x), jax.nn.sigmoid(x), b**-2, b**0, x**11


def select_extreme_constants(x, y):
    return [jnp.where(x < y, constant, x) for constant in (np.nan, np.inf, -np.inf, 1e-30, -3e38)]


def reduce_elements(x, y):
    rounded = jnp.round(jnp.stack([x, y]))  # It has ties.
    cumulative = jnp.cumsum(x), jax.lax.cummax(rounded, 1, reverse=True)
    return rounded.argmax(1), rounded.argmin(0), cumulative, y.prod(), (x > y).sum()


def apply_integer_operations(x, y):
    results = []
    for dtype in (jnp.int32, jnp.uint32, jnp.uint8, jnp.int16):
        a = x[:2].view(jnp.int32).astype(dtype)
        b = (2 * y[:2]).astype(jnp.int32).astype(dtype)  # Often 0 or -1.
        shift = (20 * y[2:4]).astype(jnp.int32).astype(dtype)
        results += [a * a - b + 1, -a, abs(a), jax.lax.div(a, b), jax.lax.rem(a, b), a // 7, a % 7]
        results += [(a & b) ^ ~(a | 5), a << shift, jax.lax.shift_right_logical(a, shift)]
        results += [jax.lax.shift_right_arithmetic(a, shift), jnp.minimum(a, b), a < b, jnp.sign(b)]
        results += [jax.lax.population_count(a), jax.lax.clz(b), a.astype(jnp.float32)]
        results += [(x * scale).astype(dtype) for scale in (200, 3e9)]
    return results, (x.view(jnp.int32) >> 1).view(jnp.float32), (x > 0) ^ (y > 0)


def sample_random_numbers(x, y):
    def sample_step(key, _):
        key, subkey = jax.random.split(key)
        return key, jax.random.normal(subkey, (2,))

    key = jax.random.fold_in(jax.random.wrap_key_data(x[:2].view(jnp.uint32)), y[0] > 0)
    key, samples = jax.lax.scan(sample_step, key, length=2)
    return samples, jax.vmap(jax.random.uniform)(jax.random.split(key)), jax.random.key_data(key)


def swap_carry(x, y):
    return jax.lax.fori_loop(0, 3, lambda _, pair: (-pair[1], pair[0]), (x, y))


def run_nested_loops(x, y):
    def grow_values(carry):
        values, count = carry
        return 2 * jax.lax.fori_loop(0, 3, lambda i, v: v + i * jnp.abs(y), values), count + 1

    return jax.lax.while_loop(lambda c: c[0].max() < 40, grow_values, (jnp.abs(x), 0)), x * y


def run_vectorized_loop(x, y):
    return jax.vmap(lambda a: jax.lax.while_loop(lambda v: v[0] < 3, lambda v: v + 1, a * y))(x)


def shift_into_zero_carry(x, y):
    return jax.lax.fori_loop(
        0, 3, lambda _, v: jnp.append(v[1:] + x[1:] * v[0], y[0]), 0 * TABLE[:6, 0]
    )


def scan_over_rows(x, y):
    def add_row(total, row):
        return total * y[0] + row, total - y

    options = ({}, {"reverse": True}, {"unroll": True})
    return [jax.lax.scan(add_row, 1.0, x[:n], **option) for option in options for n in (0, 3, 6)]


def take_branches(x, y):
    def run_loop(v):
        return jax.lax.fori_loop(0, to_index(y[1], 4), lambda _, v: jnp.sin(v) + x, v)

    branches = [jnp.negative, run_loop, lambda v: jax.lax.cond(v[0] > 0, jnp.cos, jnp.abs, v)]
    return jax.lax.switch(to_index(x[0], 3), branches, y), jnp.sin(y), jnp.cos(y)


def read_at_dynamic_indices(x, y):
    i, j = to_index(x[0], 8), to_index(y[:2], 6)
    row = jnp.asarray(TABLE).at[i].get(mode="clip")
    computed = jnp.stack([x * y, jnp.ones(6)], 1)
    window = jax.lax.dynamic_slice_in_dim(x[::-1], j[0], 5)
    texels = jnp.take(TEXTURE, to_index(y[2], 40_000), 1, mode="clip")
    filled = computed.at[j].get(mode="fill", fill_value=7.0)
    return row, computed[j], filled, window[j[1]], y[np.array([1, 0, 4, 2, 5])][i], x[:3][j], texels


def write_at_dynamic_indices(x, y):
    i = to_index(y, 6)
    updated = x.at[i[0]].set(9.0)
    window = jax.lax.dynamic_update_slice_in_dim(jnp.tile(updated, 2), y[:2], i[1], 0)
    # `updated` is read after two other updates of it.
    return (
        updated.at[i].add(y),
        updated.at[i[2]].max(0.0),
        updated[i[3]],
        window,
        x[:3].at[i].mul(y),
    )


def compact_positive_values(x, y):
    def append_if_positive(i, carry):
        def append_value(values, count):
            return values.at[count].set(jnp.stack([x[i], y[i]])), count + 1

        return jax.lax.cond(x[i] > 0, append_value, lambda *carry: carry, *carry)

    return jax.lax.fori_loop(0, 6, append_if_positive, (jnp.zeros((6, 2)), 0))


def swap_and_reuse_arrays(x, y):
    shared = x.at[to_index(y[0], 6)].set(2.0)

    def swap_arrays(i, carry):
        a, b, total = carry
        total += shared.at[i].add(1.0)[5 - i] + a[i]
        a, b = jax.lax.cond(y[i] > 0, lambda: (a.at[i].set(total), a), lambda: (b, a.at[i].add(1)))
        return b.at[5 - i].set(a[i]), a, total + b[0]

    return jax.lax.fori_loop(0, 5, swap_arrays, (shared, shared, 0.0))


def sample_arguments(*batch_shape):
    return np.random.default_rng(0).normal(size=(2, *(batch_shape or [71]), 6)).astype(np.float32)


@pytest.mark.parametrize(
    "function",
    [
        call_math_functions,
        select_extreme_constants,
        reduce_elements,
        apply_integer_operations,
        sample_random_numbers,
        swap_carry,
        run_nested_loops,
        run_vectorized_loop,
        shift_into_zero_carry,
        scan_over_rows,
        take_branches,
        read_at_dynamic_indices,
        write_at_dynamic_indices,
        compact_positive_values,
        swap_and_reuse_arrays,
    ],
)
def test_kernel_matches_vmap(function, target, kernels):
    x, y = sample_arguments()
    actual = jax.vmap(compile_kernel(function, name="test", target=target))(x, y)
    expected = jax.jit(jax.vmap(function))(x, y)
    assert len(kernels) == 1
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    for i, (a, b) in enumerate(zip(*map(jax.tree.leaves, (actual, expected)), strict=True)):
        tolerance = 2e-5 * (a.dtype.kind == "f")
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, err_msg=f"output {i}")


def test_conditional_update_in_loop_is_in_place(kernels):
    compile_kernel(compact_positive_values, name="test", target="host")(*sample_arguments(1)[:, 0])
    # The array before the loop, and none for `x` and `y`, which are read from the input.
    assert re.findall(r"float a\d+\[(\d+)\];", kernels[0].source) == ["12"]


def test_branch_keeps_its_work(kernels):
    def apply_if_positive(x, y):
        return jax.lax.fori_loop(0, 2, lambda _, v: jax.lax.cond(v > 0, jnp.exp, abs, y), x)

    compile_kernel(apply_if_positive, name="test", target="host")(1.0, 2.0)
    assert re.search(r"else \{\s+float v\d+ = expf", kernels[0].source)


@pytest.mark.parametrize("grid_shape", [(5,), (6, 11), (2, 4, 8)])
def test_grid_has_a_thread_for_each_element(grid_shape, target, kernels):
    def shade_pixel(index, table):
        return jnp.stack(index).astype(jnp.uint8), table[index[-1] % 6]

    tables, _ = sample_arguments(3)
    kernel = compile_kernel(shade_pixel, name="test", target=target, grid_shape=grid_shape)
    indices, values = jax.vmap(kernel)(tables)
    grid = np.indices(grid_shape)
    np.testing.assert_array_equal(indices, [np.stack(grid, -1)] * 3)
    np.testing.assert_array_equal(values, tables[:, grid[-1] % 6])
    assert (len(kernels), indices.dtype) == (1, np.uint8)


def test_nested_vmap_and_nested_kernel_give_one_launch(target, kernels):
    x, y = sample_arguments(3, 5)
    inner = compile_kernel(swap_carry, name="inner", target=target)

    def call_twice(function, x, y):
        return function(x, y), jax.vmap(function)(x, y)

    def map_axes(function):
        return jax.jit(jax.vmap(jax.vmap(function, (0, None)), 1))(x, y[:1].repeat(6, 0)[..., 0])

    outer = compile_kernel(functools.partial(call_twice, inner), name="outer", target=target)
    expected = map_axes(functools.partial(call_twice, swap_carry))
    chex.assert_trees_all_equal(map_axes(outer), expected)
    assert [kernel.name for kernel in kernels] == ["outer"]


def test_kernel_takes_typed_keys_and_closes_over_tracers(target, kernels):
    def sample_values(transform, key, offset):
        def add_samples(other_key):
            return jax.random.uniform(key) + jax.random.uniform(other_key) + offset

        return transform(add_samples)(jax.random.fold_in(key, 1))

    args = jax.random.split(jax.random.key(0), 3), np.arange(3.0)
    actual, expected = (
        jax.jit(jax.vmap(functools.partial(sample_values, transform)))(*args)
        for transform in (functools.partial(compile_kernel, name="test", target=target), jax.jit)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
    assert kernels


def test_kernel_runs_under_shard_map(target, kernels):
    x, y = sample_arguments()
    mesh, spec = jax.sharding.Mesh(jax.local_devices()[:1], "envs"), jax.P("envs")
    kernel = jax.vmap(compile_kernel(swap_carry, name="test", target=target))
    sharded_fn = jax.shard_map(kernel, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    chex.assert_trees_all_close(jax.jit(sharded_fn)(x, y), jax.vmap(swap_carry)(x, y), rtol=0)
    assert kernels


def replace_in_sources(monkeypatch, original, replacement):
    generate_thread_function = codegen.generate_thread_function

    def generate_modified(program):
        source = generate_thread_function(program)
        assert original in source
        return source.replace(original, replacement)

    monkeypatch.setattr(codegen, "generate_thread_function", generate_modified)


def test_verification_accepts_amplified_rounding_errors(target, kernels, monkeypatch):
    def amplify_rounding(x, y):
        return 1e7 * ((x + y) * x - x * x - x * y)

    replace_in_sources(monkeypatch, "float v", "double v")
    jax.vmap(compile_kernel(amplify_rounding, name="test", target=target))(*sample_arguments())
    assert kernels


def assert_falls_back_to_xla(expected_message, target, function=run_nested_loops):
    x, y = sample_arguments()
    with pytest.warns(RuntimeWarning, match=f"the test kernel is replaced .*{expected_message}"):
        actual = jax.vmap(compile_kernel(function, name="test", target=target))(x, y)
    chex.assert_trees_all_equal(actual, jax.jit(jax.vmap(function))(x, y))


@pytest.mark.parametrize(
    ("original", "replacement"),
    [
        (" + v", " - v"),
        ("+= example * 12", "+= example % 32 * 12"),
        ("iteration = 0;", "iteration = 1;"),
        ("2.0f", "0.0f / 0.0f"),
    ],
)
def test_miscompiled_kernel_falls_back_to_xla(original, replacement, target, monkeypatch):
    replace_in_sources(monkeypatch, original, replacement)
    assert_falls_back_to_xla("its error on .* above the limit", target)


def test_unsupported_primitive_is_named_with_its_source_line():
    def sort_values(x, y):
        return jnp.sort(x) + y

    assert_falls_back_to_xla(
        r"'sort' is not supported, at .*test_kernel\.py:\d+", "host", sort_values
    )


def test_failed_launch_falls_back_to_xla(monkeypatch):
    monkeypatch.setattr(cuda, "compile_to_ptx", lambda *_: "invalid PTX")
    monkeypatch.setattr(verification, "get_devices_to_verify", lambda _: jax.local_devices())
    assert_falls_back_to_xla("its launch on .* failed", "cuda")


def test_missing_nvrtc_falls_back_to_xla(monkeypatch):
    cuda.compile_to_ptx.cache_clear()
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    assert_falls_back_to_xla(r"install mjx-catpol\[cuda\]", "cuda")


def test_missing_c_compiler_falls_back_to_xla(monkeypatch, tmp_path):
    host.register_handler.cache_clear()
    monkeypatch.setenv("PATH", str(tmp_path))
    assert_falls_back_to_xla("no C compiler", "host")


def test_portable_ptx_has_the_major_version_and_no_newer_hint():
    ptx = '.version 8.8\n\t.pragma "nounroll";\n\t.pragma "used_bytes_mask 0xfff";\n\tret;\n'
    assert cuda.make_ptx_portable(ptx) == '.version 8.0\n\t.pragma "nounroll";\n\tret;\n'
