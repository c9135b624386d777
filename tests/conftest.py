"""Process-wide JAX settings, and the fixtures that every test package may use."""

import ctypes
import gc
import os

import jax
import pytest

from mjx_catpol.backend import detect_backend
from mjx_catpol.errors import UserError

# A run in this process and one in a child then agree, whichever test initializes JAX.
os.environ["JAX_NUM_CPU_DEVICES"] = "1"
jax.config.update("jax_num_cpu_devices", 1)
# imageio otherwise starts its video reader by a fork, which can deadlock with JAX's threads.
os.environ["IMAGEIO_FFMPEG_NO_PREVENT_SIGINT"] = "1"
gc.set_threshold(100_000)  # Tracing creates millions of objects, and little garbage.


@pytest.hookimpl(tryfirst=True)  # pytest-xdist reads the groups in its own hook.
def pytest_collection_modifyitems(items):
    """Runs each file on one worker, since its tests share compiled programs.

    The `high_memory` tests share a worker, so that no two of them overlap. They start first,
    because together they take longest.
    """
    items.sort(key=lambda item: not item.get_closest_marker("high_memory"))
    for item in items:
        is_high_memory = item.get_closest_marker("high_memory")
        group = "high_memory" if is_high_memory else item.module.__name__
        item.add_marker(pytest.mark.xdist_group(group))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and detect_backend().physics_implementation != "kernel":
        pytest.skip("needs an NVIDIA GPU that runs the physics kernel")


@pytest.fixture(autouse=True, scope="module")
def clear_jax_caches():
    """JAX retains every program that it has compiled, gigabytes for each of the larger files."""
    yield
    jax.clear_caches()
    gc.collect()
    # Allocators otherwise keep the compiler's freed heap. `.ci/run` preloads tcmalloc.
    process = ctypes.CDLL(None)
    if hasattr(process, "MallocExtension_ReleaseFreeMemory"):
        process.MallocExtension_ReleaseFreeMemory()
    elif hasattr(process, "malloc_trim"):
        process.malloc_trim(0)


@pytest.fixture(autouse=True)
def disable_xla_optimizations(request, monkeypatch):
    """Most tests run a program once, and compiling it takes half as long unoptimized."""
    if not request.node.get_closest_marker("optimized"):
        monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
        jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(autouse=True)
def disable_trace_cache(monkeypatch):
    """A stored trace would ignore a test's patches. Child processes still use the cache."""
    monkeypatch.setattr("mjx_catpol.train.run.make_trace_key", lambda *_: None)


@pytest.fixture(scope="session")
def opengl():
    """For tests that compare with dm_control's own frames."""
    from mjx_catpol.eval.dm_control_env import require_opengl

    try:
        require_opengl()
    except UserError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))
