"""Tests the render kernels, built for the host and, if marked `gpu`, for a GPU.

`test_renderer.py` also compares the host's kernels with OpenGL, and runs them under `shard_map`.
"""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

from mjx_catpol import TASKS
from mjx_catpol.backend import CPU_BACKEND
from mjx_catpol.compiler import record_kernels
from mjx_catpol.compiler.kernel.cuda import CUSTOM_CALL_TARGET
from mjx_catpol.envs.registry import make_task
from mjx_catpol.physics.edits import EditLayout
from mjx_catpol.render import Renderer
from tests.helpers.physics import CUDA_BACKEND, stub_nvrtc
from tests.helpers.render import (
    ALL_FEATURES_XML,
    assert_frames_agree,
    make_pendulum_model,
    sample_poses,
)

# A fallback to XLA would pass every comparison.
pytestmark = pytest.mark.filterwarnings("error:the render kernels")


@pytest.fixture(params=["host", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    return dataclasses.replace(CUDA_BACKEND, kernel_target=request.param)


@functools.cache
def get_pendulum_renderer(backend):
    return Renderer(make_pendulum_model(), 0, 30, 34, backend=backend)


@pytest.mark.parametrize(
    "name",
    [
        name if name == "cartpole_swingup" else pytest.param(name, marks=pytest.mark.slow)
        for name in TASKS
    ],
)
def test_kernels_match_cpu_renderer_for_task(name, backend):
    task = make_task(name)
    edited, poses = EditLayout(task.model, task.edited).rows, sample_poses(task.model, 16)
    edits = {(field, row): 0.9 * getattr(task.model, field)[row] for field, row in edited}

    def render_poses(backend):
        render = Renderer(task.model, task.camera, edited=edited, backend=backend)
        return jax.vmap(functools.partial(render, edits=edits))(*poses)

    with jax.default_device(jax.devices("cpu")[0]):
        expected = render_poses(CPU_BACKEND)
    assert_frames_agree(render_poses(backend), expected)


def test_kernels_isolate_frames_under_nested_vmap_in_scan(backend):
    render, (xpos, xquat) = get_pendulum_renderer(backend), sample_poses(make_pendulum_model(), 12)
    expected = np.stack([render(*pose) for pose in zip(xpos, xquat, strict=True)])
    assert len(np.unique(expected, axis=0)) == 12

    xquat[0], xquat[1] = np.nan, np.inf
    # The hinge does not change `xpos`.
    render_nested = jax.vmap(jax.vmap(lambda quat: render(xpos[0], quat)))
    actual = jax.lax.map(render_nested, xquat.reshape(2, 3, 2, -1, 4))
    np.testing.assert_array_equal(actual.reshape(expected.shape)[2:], expected[2:])


@pytest.mark.parametrize("camera", ["fixed", pytest.param("target", marks=pytest.mark.slow)])
def test_kernels_lower_to_three_launches_in_float32_with_x64_enabled(camera):
    model = mujoco.MjModel.from_xml_string(ALL_FEATURES_XML)
    with jax.enable_x64(), stub_nvrtc(), record_kernels() as kernels:
        poses = [jax.ShapeDtypeStruct((7, model.nbody, size), jnp.float64) for size in (3, 4)]
        render = jax.jit(jax.vmap(Renderer(model, camera, backend=CUDA_BACKEND)))
        module_text = render.trace(*poses).lower(lowering_platforms=("cuda",)).as_text()
    assert [kernel.name for kernel in kernels] == ["transform_solid", "cull_tile", "shade_pixel"]
    assert module_text.count(CUSTOM_CALL_TARGET) == 3
    assert not re.search(r"stablehlo\.(while|case|if|gather|transpose|multiply)", module_text)
    assert not any("double" in kernel.source for kernel in kernels)


def test_transform_kernel_size_is_independent_of_solid_count():
    def count_lines(solid_count):
        geoms = "".join(f'<geom size=".0{i + 1}" pos="{i} 0 0"/>' for i in range(solid_count))
        model = make_pendulum_model(f"<worldbody><body><freejoint/>{geoms}</body></worldbody>")
        with stub_nvrtc(), record_kernels() as kernels:
            render = jax.jit(jax.vmap(Renderer(model, 0, 8, 8, backend=CUDA_BACKEND)))
            render.trace(*sample_poses(model, 1)).lower(lowering_platforms=("cuda",))
        return kernels[0].source.count("\n")

    assert count_lines(60) < 1.1 * count_lines(6)
