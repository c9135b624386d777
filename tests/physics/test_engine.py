"""The engine against MuJoCo, on features that the suite's models do not cover."""

import dataclasses

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import mjx_catpol
from mjx_catpol.backend import CPU_BACKEND, make_accelerator_backend
from mjx_catpol.backend.libraries import mjx
from mjx_catpol.envs.env import EnvState
from mjx_catpol.envs.episodes import detect_faults
from mjx_catpol.envs.registry import make_task
from mjx_catpol.envs.task import Task
from mjx_catpol.physics import solver
from mjx_catpol.physics.collision.contacts import MAX_CONTACTS
from mjx_catpol.physics.engine import Physics
from tests.helpers.physics import (
    compute_step_errors,
    make_free_bodies,
    make_model,
    randomize_walker_qpos,
)

SPHERE = 'size=".08"'
CAPSULE = 'type="capsule" size=".05 .12"'
ELLIPSOID = 'type="ellipsoid" size=".15 .1 .06"'
CYLINDER = 'type="cylinder" size=".1 .07"'
BOX = 'type="box" size=".1 .07 .05"'


def make_pose_sampler(height, half_width):
    """Returns a function that gives each free body a random pose in a cube."""

    def randomize_qpos(rng, data):
        poses = data.qpos[1:].reshape(-1, 7)
        poses[:, :3] = rng.uniform(-half_width, half_width, (len(poses), 3))
        poses[:, 2] += height
        poses[:, 3:] = rng.normal(size=(len(poses), 4))

    return randomize_qpos


@pytest.mark.parametrize("cone", ["pyramidal", "elliptic"])
def test_step_matches_mujoco_for_each_geom_on_a_plane(cone):
    geoms = [f'{geom} conaffinity="0"' for geom in (SPHERE, CAPSULE, ELLIPSOID, CYLINDER, BOX)]
    geoms[0] += ' condim="1" priority="1" solref=".03 .8"'
    geoms[1] += ' friction="1.7" solimp=".5 .99 .01 .3 3"'
    model = make_model(make_free_bodies(*geoms), f'cone="{cone}" impratio="3" tolerance="1e-14"')
    sampler = make_pose_sampler(height=0.11, half_width=0.05)
    assert compute_step_errors(model, sampler, is_accepted=lambda data: data.ncon > 1).max() < 1e-6


def test_step_matches_mujoco_for_spheres_and_capsules():
    model = make_model(make_free_bodies(SPHERE, SPHERE, CAPSULE, CAPSULE), 'tolerance="1e-14"')
    assert compute_step_errors(model, make_pose_sampler(height=1, half_width=0.2)).max() < 1e-8


def test_step_matches_mujoco_for_ellipsoids_and_cylinders():
    convex_geoms = [f'{geom} contype="0"' for geom in (ELLIPSOID, CYLINDER)]
    capsule_geoms = [f'{geom} conaffinity="0"' for geom in (SPHERE, CAPSULE)]
    model = make_model(
        make_free_bodies(*convex_geoms, *capsule_geoms),
        'cone="elliptic" ccd_tolerance="1e-10" ccd_iterations="200"',
    )
    # MuJoCo finds these contacts iteratively.
    assert compute_step_errors(model, make_pose_sampler(height=1, half_width=0.2)).max() < 1.5e-4


def test_step_matches_mujoco_for_equalities_ball_limits_and_friction_loss():
    model = make_model(
        """<body pos="0 0 1"><joint type="ball" range="0 20"/>
             <geom type="capsule" size=".03" fromto="0 0 0 .3 0 0"/>
             <body pos=".3 0 0"><joint name="hinge" axis="0 1 0" frictionloss=".3" damping=".1"/>
               <geom type="capsule" size=".03" fromto="0 0 0 .3 0 0"/></body></body>""",
        'tolerance="1e-14"',
        '<equality><joint joint1="hinge" joint2="actuated" polycoef="0 1 .5 0 0"/></equality>',
    )

    def randomize_qpos(rng, data):
        data.qpos[:] += rng.normal(0, 0.2, model.nq)

    assert compute_step_errors(model, randomize_qpos, is_accepted=lambda _: True).max() < 1e-8


@pytest.mark.parametrize(
    ("backend", "state_count"),
    [
        pytest.param(make_accelerator_backend(), 64, id="xla"),
        pytest.param(dataclasses.replace(CPU_BACKEND, physics_tile_size=16), 41, id="padded_tiles"),
    ],
)
def test_step_matches_mujoco_for_each_tiling(backend, state_count):
    model = make_task("walker_walk").model
    errors = compute_step_errors(
        model, randomize_walker_qpos, state_count=state_count, backend=backend
    )
    assert errors.max() < 1e-6


def test_step_returns_nan_above_max_contacts():
    # The last sphere is 5 mm higher, so the height of the body selects the number of contacts.
    geoms = "".join(f'<geom size=".1" pos="{i} 0 0"/>' for i in range(MAX_CONTACTS))
    geoms += '<geom size=".1" pos="-1 0 .005"/>'
    model = make_model(f'<body pos="0 0 .1"><joint type="slide"/>{geoms}</body>')
    physics, data = Physics(model), mujoco.MjData(model)
    step = jax.jit(lambda qpos: physics.step(physics.at_rest().replace(qpos=qpos), jnp.zeros(1), 1))

    def step_at_depth(depth, expected_contact_count):
        data.qpos[1] = -depth
        mujoco.mj_forward(model, data)
        assert data.ncon == expected_contact_count
        return np.asarray(step(data.qpos.astype(np.float32)).qvel)

    assert np.isfinite(step_at_depth(0.002, MAX_CONTACTS)).all()
    assert np.isnan(step_at_depth(0.01, MAX_CONTACTS + 1)).all()


def test_step_returns_nan_if_the_solver_does_not_converge(monkeypatch):
    monkeypatch.setattr(solver, "_MAX_ITERATIONS", 1)
    model = make_model(make_free_bodies(BOX))
    task = Task(
        model=model,
        reset=lambda physics, key: physics.at_rest(),
        observe=lambda view: [view.qpos],
        reward=lambda view: 0.0,
    )
    env = mjx_catpol.load(task, obs="state", action_repeat=1)
    motion = env.physics.at_rest()

    def step_at_height(height):
        state = EnvState.from_motion(motion, motion.qpos, jnp.int32(0))
        state = state.replace(qpos=motion.qpos.at[3].set(height), qvel=jnp.arange(7.0))
        return env.advance_state(state, jnp.zeros(1))

    # One iteration solves free flight, but not a sliding contact.
    states, rewards = jax.jit(jax.vmap(step_at_height))(jnp.array([1.0, 0.04]))
    is_physics_fault, _, _ = detect_faults(states, rewards, jnp.zeros((2, 1)))
    assert is_physics_fault.tolist() == [False, True]


DEGENERATE_SCENES = """
  <geom type="capsule" size=".05 .4" pos="0 0 2" euler="0 90 0"/>
  <body name="parallel capsule" pos=".3 0 2.099"><joint type="slide"/><joint axis="0 1 0"/>
    <geom type="capsule" size=".05 .2" euler="0 90 0"/></body>
  <body name="intersecting capsule" pos="-.3 0 2.02"><joint type="slide"/><joint axis="0 1 0"/>
    <geom type="capsule" size=".05 .1" euler="0 20 0"/></body>
  <geom type="cylinder" size="1 .1" pos="0 0 3"/>
  <body name="sphere inside a cylinder" pos=".5 0 3.09"><joint type="slide"/>
    <joint type="slide" axis="1 0 0"/><geom size=".015"/></body>
  <body name="capsule on a cap" pos="-.5 0 3.149"><joint type="slide"/><joint axis="0 1 0"/>
    <geom type="capsule" size=".05 .2" euler="0 90 0"/></body>
  <frame pos="0 0 -2" euler="25 15 0">
    <geom type="plane" size="2 2 .1" contype="2" conaffinity="2"/>
    <body name="capsule normal to a plane" pos="0 0 .249"><joint type="slide"/>
      <joint type="slide" axis="1 0 0"/><joint type="slide" axis="0 1 0"/>
      <geom type="capsule" size=".05 .2" contype="2" conaffinity="2"/></body>
  </frame>
  <body name="within the margin of both limits"><geom size=".1" contype="0" conaffinity="0"/>
    <joint type="slide" range="-.01 .02" margin=".05"/></body>
"""


@pytest.mark.parametrize(
    ("cone", "contact_block_size"),
    [("elliptic", 2), ("pyramidal", 64)],
    ids=["compacted", "static"],
)
def test_step_matches_mujoco_in_degenerate_poses_in_float32(cone, contact_block_size):
    model = make_model(DEGENERATE_SCENES, f'cone="{cone}"')
    data = mujoco.MjData(model)
    data.qvel[:] = np.random.default_rng(0).uniform(-0.5, 0, model.nv)
    backend = dataclasses.replace(CPU_BACKEND, contact_block_size=contact_block_size)
    physics = Physics(model, backend=backend)
    motion = physics.at_rest().replace(qvel=jnp.asarray(data.qvel))
    actual = jax.jit(lambda motion: physics.step(motion, jnp.zeros(1), 1))(motion).qvel
    mujoco.mj_step(model, data)
    assert data.ncon == 7
    np.testing.assert_allclose(actual, data.qvel, atol=2e-5)


def test_sphere_dropped_on_a_wide_cylinder_rests_where_it_lands():
    model = make_model("""<geom type="cylinder" size="1 .1" pos="0 0 .9"/>
        <body pos=".5 0 1.8"><freejoint/><geom size=".015"/></body>""")
    physics = Physics(model)
    motion = jax.jit(lambda: physics.step(physics.at_rest(), jnp.zeros(1), 600))()
    np.testing.assert_allclose(motion.qpos[1:4], [0.5, 0, 1.0146], atol=1e-4)


def test_edit_normalizes_a_body_quaternion():
    physics = Physics(make_model(), edited=[("body_quat", "actuated")])
    motion = physics.edit(physics.at_rest(), "body_quat", "actuated", [3.0, 0.0, 4.0, 0.0])
    np.testing.assert_allclose(motion.edits, [0.6, 0, 0.8, 0], atol=1e-7)


def test_physics_modifies_neither_the_model_nor_mjx():
    model = make_model(make_free_bodies(SPHERE))

    def read_settings():
        contact_count = mjx.make_data(model)._impl.ncon
        return model.opt.disableflags, model.geom_contype.tolist(), contact_count

    expected = read_settings()
    Physics(model)
    assert read_settings() == expected
