"""Each collider's contacts against `mj_collision`, in shallow, deep and degenerate poses."""

import itertools

import jax
import mujoco
import numpy as np
import pytest

from mjx_catpol.envs.registry import make_task
from mjx_catpol.physics.collision.candidates import make_candidates
from mjx_catpol.physics.collision.colliders import get_collider
from mjx_catpol.physics.collision.pairs import find_geom_pairs

GEOM_TYPES = ("plane", "sphere", "capsule", "ellipsoid", "cylinder", "box")
POSE_COUNT = 1000
QUARTER_TURNS = np.array([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [0, 1, 0, 0], [1, 0, 0, 1]])


def make_pair_model(geom_types, sizes):
    """Returns a model with a static geom and a free one."""
    first, second = (
        f'<geom type="{geom_type}" size="{x} {y} {z}"/>'
        for geom_type, (x, y, z) in zip(geom_types, sizes, strict=True)
    )
    return mujoco.MjModel.from_xml_string(f"""
    <mujoco><option ccd_tolerance="1e-12" ccd_iterations="1000"/>
      <worldbody><body>{first}</body><body><freejoint/>{second}</body></worldbody>
    </mujoco>""")


SUPPORTED_PAIRS = [
    geom_types
    for geom_types in itertools.combinations_with_replacement(GEOM_TYPES, 2)
    if geom_types[1] != "plane" and get_collider(make_pair_model(geom_types, np.ones((2, 3))), 0, 1)
]


def sample_pose(rng, model, data):
    """Sets both poses. The axes are in general position, aligned, or within degrees of aligned."""
    model.body_quat[1] = rng.normal(size=4) if rng.random() < 0.5 else [1, 0, 0, 0]
    mujoco.mju_normalize4(model.body_quat[1])
    quaternion = rng.choice(QUARTER_TURNS) + rng.normal(0, rng.choice([0, 2e-5, 0.03, 10]), 4)
    mujoco.mju_normalize4(quaternion)
    mujoco.mju_mulQuat(data.qpos[3:], model.body_quat[1], quaternion)
    offset = rng.normal(0, rng.choice([0.04, 0.15]), 3)
    if model.geom_type[1] <= int(mujoco.mjtGeom.mjGEOM_CAPSULE):  # Centers and axes can coincide.
        offset *= rng.random(3) < 0.7
    mujoco.mju_rotVecQuat(data.qpos[:3], offset, model.body_quat[1])


def compute_contacts(model, seed):
    """Returns MuJoCo's contacts and the collider's in each pose, and the geoms' z axes.

    A contact is a row of `dist`, `pos` and the normal.
    """
    rng, data, poses, expected = np.random.default_rng(seed), mujoco.MjData(model), [], []
    for _ in range(POSE_COUNT):
        sample_pose(rng, model, data)
        mujoco.mj_fwdPosition(model, data)
        poses.append((data.geom_xpos.copy(), data.geom_xmat.reshape(-1, 3, 3).copy()))
        contacts = data.contact
        expected.append(np.hstack([contacts.dist[:, None], contacts.pos, contacts.frame[:, :3]]))
    geom_xpos, geom_xmat = (np.stack(x, -1) for x in zip(*poses, strict=True))
    with jax.enable_x64():
        compute_geometry = jax.jit(make_candidates(model, [(0, 1)]).compute_geometry)
        geometry = jax.device_get(compute_geometry(geom_xpos, geom_xmat))
    rows = np.stack([geometry.dist, *geometry.pos, *geometry.normal]).T
    return expected, [contacts[contacts[:, 0] < 0] for contacts in rows], geom_xmat[:, :, 2].T


@pytest.mark.parametrize("geom_types", SUPPORTED_PAIRS, ids="-".join)
@pytest.mark.parametrize(
    "seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 12))]
)
def test_collider_matches_mujoco(geom_types, seed):
    model = make_pair_model(geom_types, np.random.default_rng(seed).uniform(0.02, 0.2, (2, 3)))
    limit = 1e-4 if get_collider(model, 0, 1).uses_ccd else 1e-7
    all_expected, all_actual, all_axes = compute_contacts(model, seed)
    assert [len(rows) for rows in all_actual] == [len(rows) for rows in all_expected]
    assert sum(len(rows) > 0 for rows in all_expected) > POSE_COUNT / 4
    for expected, actual, axes in zip(all_expected, all_actual, all_axes, strict=True):
        differences = [
            expected - actual[list(x)] for x in itertools.permutations(range(len(actual)))
        ]
        difference = min(differences, key=lambda x: np.abs(x).sum())
        is_parallel = np.linalg.norm(np.cross(*axes.T)) < 1e-12
        if geom_types == ("capsule", "cylinder") and is_parallel and len(actual) == 1:
            # They touch along a line, on which rounding can move MuJoCo's point.
            difference[:, 1:4] = np.cross(difference[:, 1:4], axes[:, 0])
        assert np.abs(difference).max(initial=0) < limit


@pytest.mark.parametrize("name", ["cheetah_run", "humanoid_walk", "quadruped_walk"])
def test_find_geom_pairs_includes_every_contact_at_any_joint_angles(name):
    model, rng, touching_pairs = make_task(name).model, np.random.default_rng(0), set()
    data = mujoco.MjData(model)
    for _ in range(2000):
        data.qpos[:] = rng.uniform(-np.pi, np.pi, model.nq)
        mujoco.mj_kinematics(model, data)
        mujoco.mj_collision(model, data)
        touching_pairs.update(map(frozenset, data.contact.geom.tolist()))
    assert len(touching_pairs) > 15
    assert touching_pairs <= set(map(frozenset, find_geom_pairs(model)))


@pytest.mark.parametrize(
    ("distance", "edited_rows", "expected"),
    [(1.19, [], [(0, 1)]), (1.21, [], []), (1.21, [("body_pos", 1)], [(0, 1)])],
)
def test_find_geom_pairs_drops_only_pairs_out_of_reach(distance, edited_rows, expected):
    model = mujoco.MjModel.from_xml_string(f"""
    <mujoco><worldbody>
      <geom size=".1" pos="{distance} 0 0"/><body><joint/><geom size=".1" pos="0 1 0"/></body>
    </worldbody></mujoco>""")
    assert find_geom_pairs(model, edited_rows) == expected
