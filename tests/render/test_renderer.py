"""Tests the renderer's cameras, image sizes, features, batching and input validation."""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

from mjx_catpol.backend import make_accelerator_backend
from mjx_catpol.errors import UserError
from mjx_catpol.render import Renderer
from mjx_catpol.render.raycast import bitset, culling
from tests.helpers.physics import HOST_KERNEL_BACKEND
from tests.helpers.render import (
    ALL_FEATURES_XML,
    FLOOR_AND_LIGHT_XML,
    PENDULUM_XML,
    assert_frames_agree,
    make_pendulum_model,
    randomize_qpos,
    sample_poses,
)

# A fallback to XLA would pass every comparison.
pytestmark = pytest.mark.filterwarnings("error:the render kernels")

MESH_ASSET_XML = '<asset><mesh name="m" vertex="0 0 0 1 0 0 0 1 0 0 0 1"/></asset>'
HFIELD_ASSET_XML = '<asset><hfield name="h" nrow="2" ncol="2" size="1 1 1 1"/></asset>'
TEXTURE_ASSET_XML = """<asset><texture name="t" builtin="flat" width="8" height="8"/>
<material name="t" texture="t"/></asset>"""
WRAPPED_TENDON_XML = """<worldbody><site name="a" pos="-1 0 0"/><site name="b" pos="1 0 0"/>
<geom name="g" size=".1"/></worldbody><tendon><spatial name="rope">
<site site="a"/><geom geom="g"/><site site="b"/></spatial></tendon>"""

# `zfar` is 3, so a skybox is 2.1 from the camera. The placeholders take assets and world children.
SHORT_RANGE_XML = """
<mujoco>
  <statistic extent="1"/>
  <visual><map zfar="3"/></visual>
  <asset><material name="mirror" reflectance=".6"/><material name="glow" emission="1"/>{}</asset>
  <worldbody>
    <camera name="side" pos="0 -2 1" xyaxes="1 0 0 0 .4 1"/>
    <camera name="top" pos="0 0 2.5"/>
    <geom size=".1" pos="0 -.5 .6"/>
    {}
  </worldbody>
</mujoco>
"""
SKYBOX_XML = '<texture type="skybox" builtin="flat" rgb1="0 .4 0" rgb2="0 .4 0" width="8"/>'
WIDE_FLOOR_XML = '<geom type="plane" size="8 8 .5" rgba=".6 .7 .9 1"/>'
# The wall is inside the skybox, and most of its reflection is outside.
REFLECTED_WALL_XML = """<geom type="plane" size="1 1 .5" pos="0 0 .6" material="mirror"/>
<geom type="plane" size="1 .3 .1" pos=".4 0 .9" zaxis="-1 0 0" rgba="1 0 0 1" material="glow"/>"""
# A sphere outside the skybox, and a capsule that crosses it.
DISTANT_SOLIDS_XML = """<geom size=".4" pos="0 .65 0"/>
<geom type="capsule" size=".04" fromto=".5 -.4 .3 .5 .6 .3"/>"""
DISTANT_LIGHT_XML = WIDE_FLOOR_XML + '<light pos="0 0 5"/>'
TRANSPARENT_PAIR_XML = """<geom type="plane" size="1 1 .1" rgba="0 0 1 .5"/>
<geom size=".3" pos="0 -.3 .4" rgba="1 0 0 .5"/>"""
SHADOWING_PLANE_XML = """<light pos="0 0 2.5"/><geom type="plane" size=".5 .5 .1" pos="0 -.3 1.2"/>
<geom size=".3" pos="0 -.3 .1"/>"""

# Runs in a child process, because JAX fixes its device count at startup.
SHARD_MAP_SCRIPT = """
import sys
import jax, mujoco, numpy as np
from mjx_catpol.render import Renderer
from tests.helpers.physics import HOST_KERNEL_BACKEND

xml, input_path, output_path = sys.argv[1:]
mesh, spec = jax.sharding.Mesh(jax.devices(), "envs"), jax.P("envs")
poses, shards = np.load(input_path), []
for backend in (None, HOST_KERNEL_BACKEND):
    render = Renderer(mujoco.MjModel.from_xml_string(xml), height=30, width=34, backend=backend)

    def render_shard(xpos, xquat):
        frames = jax.vmap(render)(xpos, xquat)
        assert jax.typeof(frames).mat.varying == {"envs"}
        return frames

    render_sharded = jax.shard_map(render_shard, mesh=mesh, in_specs=spec, out_specs=spec)
    frames = jax.jit(render_sharded)(poses["xpos"], poses["xquat"])
    shards.append([shard.data for shard in frames.addressable_shards])
np.save(output_path, np.array(shards))
"""
TIMEOUT_SECONDS = 300


def make_worldbody(children):
    return f"<worldbody>{children}</worldbody>"


def render_individually(render, poses):
    return np.stack([render(xpos, xquat) for xpos, xquat in zip(*poses, strict=True)])


def compute_max_error(actual, expected):
    return np.abs(np.asarray(actual, int) - np.asarray(expected, int)).max()


def compute_psnr(actual, expected):
    return 10 * np.log10(255**2 / np.mean((np.asarray(actual, float) - expected) ** 2))


def make_renderers(*args, **kwargs):
    """Returns the default device's renderer, and one that runs a GPU's kernels on the CPU."""
    return Renderer(*args, **kwargs), Renderer(*args, **kwargs, backend=HOST_KERNEL_BACKEND)


def assert_matches_opengl(physics, camera, size=(64, 64), edited=(), perturb=None, stddev=0.4):
    """Compares six random states, calling `perturb(rng)` after sampling each `qpos`."""
    model, data, rng = physics.model.ptr, physics.data.ptr, np.random.default_rng(0)
    renderers = make_renderers(model, camera, *size, edited=edited)
    frames, expected = [], []
    for _ in range(6):
        randomize_qpos(model, data, rng, stddev)
        if perturb:
            perturb(rng)
            physics.forward()
        edits = {(name, row): getattr(model, name)[row] for name, row in edited}
        frames.append([np.asarray(render(data.xpos, data.xquat, edits)) for render in renderers])
        expected.append(physics.render(*size, camera_id=camera).copy())
    frames, expected = np.stack(frames, 1), np.stack(expected)
    is_foreground = np.abs(expected - np.median(expected, 0)).max(-1) > 16
    assert is_foreground.sum() > 100
    for actual in frames:
        assert actual.dtype == np.uint8
        assert compute_psnr(actual, expected) > 37
        assert compute_psnr(actual[is_foreground], expected[is_foreground]) > 30
    assert_frames_agree(*frames)


@functools.cache
def get_pendulum_reference():
    """Returns a renderer, 12 poses, and their individually rendered frames."""
    model = make_pendulum_model()
    render, poses = Renderer(model, height=30, width=34), sample_poses(model, 12)
    frames = render_individually(render, poses)
    assert frames.shape == (12, 30, 34, 3)
    assert len(np.unique(frames, axis=0)) == 12
    return render, poses, frames


@pytest.fixture
def load_physics(opengl):
    from dm_control.mujoco import Physics

    return Physics.from_xml_string


@pytest.mark.parametrize(
    ("camera", "size"),
    [
        ("fixed", (84, 84)),
        pytest.param("target", (45, 70), marks=pytest.mark.slow),
        pytest.param("track", (96, 50), marks=pytest.mark.slow),
        ("attached", (64, 64)),
        pytest.param("below", (64, 64), marks=pytest.mark.slow),
    ],
)
def test_renderer_matches_opengl_with_all_features(load_physics, camera, size):
    assert_matches_opengl(load_physics(ALL_FEATURES_XML), camera, size)


def test_renderer_matches_opengl_with_edits(load_physics):
    physics = load_physics(ALL_FEATURES_XML)
    model = physics.model.ptr
    edited = [
        ("geom_pos", model.geom("cylinder").id),
        ("geom_size", model.geom("sphere").id),
        ("site_pos", model.site("anchor").id),
        ("site_size", model.site("tip").id),
        ("light_pos", model.light("spot").id),
        ("body_pos", model.body("transparent").id),
        ("dof_damping", 0),
    ]
    defaults = {(name, row): getattr(model, name)[row].copy() for name, row in edited}

    def randomize_edits(rng):
        for (name, row), value in defaults.items():
            getattr(model, name)[row] = value * rng.uniform(0.5, 1.5)

    assert_matches_opengl(physics, "target_com", edited=edited, perturb=randomize_edits)


def test_renderer_matches_opengl_without_lights_planes_skybox_or_multisampling(load_physics):
    visual_xml = '<visual><headlight active="0"/><quality offsamples="0"/></visual>'
    assert_matches_opengl(load_physics(PENDULUM_XML.format(visual_xml)), "side")


@pytest.mark.parametrize(
    ("asset_xml", "world_xml", "camera", "min_psnr"),
    [
        pytest.param("", WIDE_FLOOR_XML, "side", 50, id="plane_without_skybox"),
        # MuJoCo's cylinder has 28 slices, which moves the edge of the floor slightly.
        pytest.param(
            SKYBOX_XML,
            WIDE_FLOOR_XML,
            "side",
            44,
            id="plane_beyond_skybox_side",
            marks=pytest.mark.slow,
        ),
        pytest.param(SKYBOX_XML, WIDE_FLOOR_XML, "top", 50, id="plane_beyond_skybox_cap"),
        pytest.param(SKYBOX_XML, DISTANT_SOLIDS_XML, "side", 50, id="solid_beyond_skybox"),
        pytest.param(
            SKYBOX_XML,
            REFLECTED_WALL_XML,
            "top",
            50,
            id="reflection_beyond_skybox",
            marks=pytest.mark.slow,
        ),
        pytest.param("", DISTANT_LIGHT_XML, "top", 50, id="caster_beyond_light_range"),
        pytest.param("", TRANSPARENT_PAIR_XML, "side", 47, id="transparent_solid_over_plane"),
        pytest.param("", SHADOWING_PLANE_XML, "side", 45, id="plane_shadow_on_solid"),
    ],
)
def test_renderer_matches_opengl_in_clipping_blending_and_shadows(
    load_physics, asset_xml, world_xml, camera, min_psnr
):
    physics = load_physics(SHORT_RANGE_XML.format(asset_xml, world_xml))
    expected = physics.render(64, 64, camera_id=camera)
    for render in make_renderers(physics.model.ptr, camera):
        assert compute_psnr(render(physics.data.xpos, physics.data.xquat), expected) > min_psnr


def test_renderer_matches_opengl_far_from_origin(opengl):
    from dm_control import suite

    physics = suite.load("walker", "run").physics

    def translate_root(rng):
        physics.named.data.qpos["rootx"] = rng.uniform(200, 400)

    assert_matches_opengl(physics, "back", perturb=translate_root, stddev=0.2)


@pytest.mark.parametrize("camera", ["fixed", pytest.param("attached", marks=pytest.mark.slow)])
def test_culling_preserves_image(camera, monkeypatch):
    model = mujoco.MjModel.from_xml_string(ALL_FEATURES_XML)
    poses = sample_poses(model, 24)
    culled = jax.vmap(Renderer(model, camera, 32, 32))(*poses)

    bin_solids, find_shadowed_tiles = culling.bin_solids, culling.find_shadowed_tiles

    def bin_all_solids(ray, screen_bounds, rows):
        all_bits = bitset.pack_bits(np.ones(len(rows), bool))
        return [a | b for a, b in zip(bin_solids(ray, screen_bounds, rows), all_bits, strict=True)]

    monkeypatch.setattr(culling, "bin_solids", bin_all_solids)
    monkeypatch.setattr(
        culling, "find_shadowed_tiles", lambda *args: find_shadowed_tiles(*args) | True
    )
    unculled = jax.vmap(Renderer(model, camera, 32, 32))(*poses)
    # Static tiles are shaded in NumPy, whose rounding can differ from XLA's.
    assert compute_max_error(culled, unculled) <= 1


def test_renderer_is_independent_of_batch():
    render, (xpos, xquat), expected = get_pendulum_reference()
    indices = np.random.default_rng(0).integers(12, size=1999)  # Three blocks; the last is padded.
    actual = jax.vmap(render)(xpos[indices], xquat[indices])
    np.testing.assert_array_equal(actual, expected[indices])


def test_renderer_isolates_non_finite_frames():
    render, (xpos, xquat), expected = get_pendulum_reference()
    indices = np.arange(1999) % 12  # The previous test's batch size, which reuses its program.
    xpos = xpos[indices]
    xpos[0], xpos[1] = np.nan, np.inf
    actual = np.asarray(jax.vmap(render)(xpos, xquat[indices]))
    np.testing.assert_array_equal(actual[2:], expected[indices[2:]])


def test_renderer_under_nested_vmap_in_scan_with_unbatched_argument():
    render, (xpos, xquat), expected = get_pendulum_reference()
    # The hinge does not change `xpos`.
    render_nested = jax.vmap(jax.vmap(lambda quat: render(xpos[0], quat)))
    actual = np.asarray(jax.lax.map(render_nested, xquat.reshape(2, 3, 2, -1, 4)))
    np.testing.assert_array_equal(actual.reshape(expected.shape), expected)


def test_renderer_under_shard_map_on_four_devices(tmp_path):
    _, (xpos, xquat), expected = get_pendulum_reference()
    input_path, output_path = tmp_path / "poses.npz", tmp_path / "shards.npy"
    np.savez(input_path, xpos=xpos, xquat=xquat)
    xml = PENDULUM_XML.format(FLOOR_AND_LIGHT_XML)
    subprocess.run(
        [
            sys.executable,
            "-Werror:the render kernels",
            "-c",
            SHARD_MAP_SCRIPT,
            xml,
            input_path,
            output_path,
        ],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"},
        check=True,
        timeout=TIMEOUT_SECONDS,
    )
    xla_shards, kernel_shards = np.load(output_path)
    np.testing.assert_array_equal(xla_shards, expected.reshape(4, 3, 30, 34, 3))
    assert_frames_agree(kernel_shards, xla_shards)


def test_renderer_with_accelerator_backend_without_kernels_matches_cpu_backend():
    _, poses, expected = get_pendulum_reference()
    render = Renderer(make_pendulum_model(), 0, 30, 34, backend=make_accelerator_backend())
    np.testing.assert_array_equal(jax.vmap(render)(*poses), expected)


def test_renderer_bounds_temporary_memory():
    model = make_pendulum_model()
    poses = (jax.ShapeDtypeStruct((8192, model.nbody, size), jnp.float32) for size in (3, 4))
    memory = jax.jit(jax.vmap(Renderer(model))).lower(*poses).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.output_size_in_bytes / 4


@pytest.mark.parametrize("camera", ["fixed", "target"])
def test_renderer_lowers_for_cuda_in_float32_with_x64_enabled(camera):
    model = mujoco.MjModel.from_xml_string(ALL_FEATURES_XML)
    with jax.enable_x64():
        poses = [jax.ShapeDtypeStruct((7, model.nbody, size), jnp.float64) for size in (3, 4)]
        render = jax.jit(jax.vmap(Renderer(model, camera)))
        module_text = jax.export.export(render, platforms=["cuda"])(*poses).mlir_module()
    assert not re.search("callback|dot_general|inlineable", module_text)
    assert not re.search(r"stablehlo\.(add|multiply|divide).*xf64>", module_text)


@pytest.mark.parametrize(
    ("extra_xml", "options", "message"),
    [
        ("", {"camera": "top"}, r"Unknown camera 'top'.*0 \(side\)"),
        ("", {"camera": -1}, "Unknown camera -1"),
        ("", {"height": 0}, "height"),
        ("", {"width": 6.5}, "width"),
        ("", {"edited": [("geom_rgba", 0)]}, "geom_rgba"),
        ("", {"edited": [("cam_pos", 0)]}, "cam_pos"),
        ("", {"edited": [("geom_pos", 9)]}, "no row 9"),
        (make_worldbody('<light mode="trackcom"/>'), {"edited": [("body_mass", 1)]}, "body_mass"),
        (make_worldbody('<camera projection="orthographic"/>'), {"camera": 1}, "orthographic"),
        (
            MESH_ASSET_XML + make_worldbody('<geom name="rock" type="mesh" mesh="m"/>'),
            {},
            "mesh.*'rock'",
        ),
        (HFIELD_ASSET_XML + make_worldbody('<geom type="hfield" hfield="h"/>'), {}, "hfield"),
        (
            TEXTURE_ASSET_XML + make_worldbody('<geom size="1" material="t"/>'),
            {},
            "texture on a sphere",
        ),
        (WRAPPED_TENDON_XML, {}, "wrapping.*'rope'"),
        (make_worldbody('<geom type="plane" size="0 0 1"/>'), {}, "infinite plane"),
        (
            FLOOR_AND_LIGHT_XML + make_worldbody('<geom type="plane" size=".2 .2 1" pos="0 0 1"/>'),
            {},
            "shadow of",
        ),
    ],
)
def test_renderer_rejects_unsupported_configuration(extra_xml, options, message):
    with pytest.raises(UserError, match=message):
        Renderer(make_pendulum_model(extra_xml), **options)


def test_renderer_ignores_hidden_mesh():
    _, (xpos, xquat), expected = get_pendulum_reference()
    mesh_xml = MESH_ASSET_XML + make_worldbody('<geom type="mesh" mesh="m" group="3"/>')
    render = Renderer(make_pendulum_model(FLOOR_AND_LIGHT_XML + mesh_xml), 0, 30, 34)
    assert compute_max_error(render(xpos[0], xquat[0]), expected[0]) <= 1


def test_renderer_rejects_missing_edit_and_wrong_shape():
    model = make_pendulum_model()
    xpos, xquat = sample_poses(model, 2)
    render = Renderer(model, edited=[("geom_pos", 1)])
    with pytest.raises(UserError, match="geom_pos"):
        render(xpos[0], xquat[0], {})
    with pytest.raises(UserError, match=r"xpos of shape \(2, 3\)"):
        render(xpos, xquat, {("geom_pos", 1): np.zeros(3)})
