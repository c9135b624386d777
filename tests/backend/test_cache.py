"""The persistent compilation cache."""

import chex
import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from mjx_catpol.backend import cache, traces
from mjx_catpol.backend.traces import cache_trace
from mjx_catpol.compiler import compile_kernel


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """The default directory, in which every program is cached."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(traces, "_warning_categories", set())
    options = {
        "jax_compilation_cache_dir": None,
        "jax_compilation_cache_max_size": -1,
        "jax_enable_compilation_cache": True,
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    original_options = {name: jax.config.values[name] for name in options}
    set_cache_options(options)
    yield tmp_path / "mjx-catpol"
    set_cache_options(original_options)


def set_cache_options(options):
    for name, value in options.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


def compile_and_add(addend):
    """Bypasses JAX's caches in memory, as a new process does."""
    jax.clear_caches()
    return jax.jit(lambda x: x + addend)(np.float32(1))


@pytest.mark.filterwarnings("error:Error reading persistent")
@pytest.mark.parametrize("retained_fraction", [0, 0.5])
def test_truncated_entry_is_replaced(retained_fraction, cache_directory):
    cache.enable_compilation_cache()
    compile_and_add(2)
    (entry,) = cache_directory.glob("*-cache")
    contents = entry.read_bytes()
    entry.write_bytes(contents[: int(retained_fraction * len(contents))])
    with pytest.warns(UserWarning, match="Error reading persistent"):
        assert compile_and_add(2) == 3
    assert entry.stat().st_size > 0.9 * len(contents)
    assert compile_and_add(2) == 3


def test_cache_evicts_entries_beyond_size_limit(cache_directory, monkeypatch):
    monkeypatch.setattr(cache, "_MAX_CACHE_BYTES", max_bytes := 8000)
    cache.enable_compilation_cache()
    for addend in range(program_count := 12):
        compile_and_add(addend)
    sizes = [entry.stat().st_size for entry in cache_directory.glob("*-cache")]
    assert 0 < len(sizes) < program_count and sum(sizes) <= max_bytes


def test_entry_is_read_back_unless_it_is_truncated(cache_directory):
    cache.write_entry(("key", 1), b"ignored, because the cache is not enabled")
    cache.enable_compilation_cache()
    assert cache.read_entry(("key", 1)) is None
    cache.write_entry(("key", 1), b"contents")
    assert [cache.read_entry(("key", i)) for i in (1, 2)] == [b"contents", None]
    (entry,) = cache_directory.glob("*-cache")
    entry.write_bytes(entry.read_bytes()[:-1])
    assert cache.read_entry(("key", 1)) is None
    cache.write_entry(("key", 1), b"repaired")
    assert cache.read_entry(("key", 1)) == b"repaired"


def call_in_new_process(function, key, *args):
    jax.clear_caches()
    return jax.jit(cache_trace(function, key))(*args)


def test_trace_is_reused_only_for_equal_key_arguments_and_options(cache_directory):
    traced_shapes = []

    def double_values(tree):
        traced_shapes.append(tree["x"].shape)
        return {"y": (2 * tree["x"], None)}

    cache.enable_compilation_cache()
    for key, size in [("a", 1), ("a", 1), ("a", 2), ("b", 2), ("b", 2), (None, 2), (None, 2)]:
        result = call_in_new_process(double_values, key, {"x": np.ones(size, np.float32)})
        chex.assert_trees_all_equal(result, {"y": (np.full(size, 2.0), None)})
    assert traced_shapes == [(1,), (2,), (2,), (2,), (2,)]
    with jax.default_matmul_precision("highest"):
        call_in_new_process(double_values, "a", {"x": np.ones(1, np.float32)})
    assert len(traced_shapes) == 6


def test_no_trace_is_stored_after_a_warning(cache_directory):
    cache.enable_compilation_cache()
    sort_values = compile_kernel(jax.numpy.sort, name="test", target="host")
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="the test kernel is replaced"):
            assert call_in_new_process(sort_values, "key", np.array([2, 1])).tolist() == [1, 2]
    assert call_in_new_process(abs, "key", np.float32(-1)) == 1
    assert not list(cache_directory.glob("mjx_catpol-*"))


def test_trace_with_a_registered_handler_is_not_stored(cache_directory):
    cache.enable_compilation_cache()
    negate_value = compile_kernel(lambda x: -x, name="test", target="host")
    assert call_in_new_process(negate_value, "key", np.float32(1)) == -1
    assert not list(cache_directory.glob("mjx_catpol-*"))
