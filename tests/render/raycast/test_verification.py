"""A renderer whose kernels are wrong, or cannot be compiled, warns and uses XLA operations."""

import sys
import types

import jax
import numpy as np
import pytest

from mjx_catpol.compiler.kernel import codegen, cuda
from mjx_catpol.numerics import arrays as xp
from mjx_catpol.render import Renderer
from mjx_catpol.render.raycast import tile_shader, verification
from tests.helpers.physics import CUDA_BACKEND, HOST_KERNEL_BACKEND
from tests.helpers.render import make_pendulum_model, sample_poses


def assert_falls_back_to_xla(expected_message, backend=HOST_KERNEL_BACKEND):
    model = make_pendulum_model()
    render = jax.vmap(Renderer(model, 0, 30, 34, backend=backend))
    with pytest.warns(RuntimeWarning, match=f"render kernels are replaced .*{expected_message}"):
        jaxpr = jax.make_jaxpr(render)(*sample_poses(model, 2))
    assert "scalar_kernel" not in str(jaxpr)


@pytest.mark.parametrize(
    ("original", "replacement"),
    [
        ("iteration < iteration_limit", "iteration < 1"),
        ("input_float32 += example *", "input_float32 += example % 2 *"),
    ],
    ids=["truncated_loop", "wrong_frame"],
)
def test_miscompiled_kernel_falls_back_to_xla(original, replacement, monkeypatch):
    generate = codegen.generate_thread_function
    monkeypatch.setattr(
        codegen, "generate_thread_function", lambda x: generate(x).replace(original, replacement)
    )
    assert_falls_back_to_xla("of the checked pixels are wrong")


def test_kernel_without_shadows_falls_back_to_xla(monkeypatch):
    cast_shadow_rays = tile_shader.cast_shadow_rays

    def cast_rays_in_numpy_only(*args):
        is_shadowed = cast_shadow_rays(*args)
        return is_shadowed & np.bool_(not xp.is_traced(is_shadowed))

    monkeypatch.setattr(tile_shader, "cast_shadow_rays", cast_rays_in_numpy_only)
    assert_falls_back_to_xla("of the checked pixels are wrong")


@pytest.fixture
def cuda_kernels_on_default_device(monkeypatch):
    monkeypatch.setattr(verification, "get_devices_to_verify", lambda _: jax.local_devices()[:1])


def test_failed_launch_falls_back_to_xla(cuda_kernels_on_default_device, monkeypatch):
    monkeypatch.setattr(cuda, "compile_to_ptx", lambda *_: "invalid PTX")
    assert_falls_back_to_xla("the launch on .* failed", CUDA_BACKEND)


def test_missing_nvrtc_falls_back_to_xla(cuda_kernels_on_default_device, monkeypatch):
    cuda.compile_to_ptx.cache_clear()
    monkeypatch.setitem(sys.modules, "cuda.bindings", types.ModuleType("cuda.bindings"))
    assert_falls_back_to_xla(r"install mjx-catpol\[cuda\]", CUDA_BACKEND)
