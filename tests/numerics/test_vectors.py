"""Compares vectors, frames and poses with NumPy and SciPy."""

import jax
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from mjx_catpol.numerics.vectors import Axes, Pose, Vec3, make_vec3

BATCH_SIZE = 5


def to_array(vector):
    """Returns [..., 3]."""
    return np.stack(list(vector), axis=-1)


def to_matrix(axes):
    """Returns [..., 3, 3], with one axis per column."""
    return np.stack([to_array(axis) for axis in axes], axis=-1)


def sample_vectors(seed):
    return np.random.default_rng(seed).normal(size=(BATCH_SIZE, 3))


def sample_pose(seed):
    """Returns a `Pose`, and the equivalent SciPy rotation."""
    rotation = Rotation.random(BATCH_SIZE, rng=seed)
    axes = Axes.from_quaternion(*rotation.as_quat(scalar_first=True).T)
    return Pose(make_vec3(sample_vectors(seed).T), axes), rotation


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit], ids=["constant", "traced"])
def test_vec3_matches_numpy(transform):
    def apply_operations(a, b):
        return a.dot(b), a.cross(b), (a * 2.0 - b + -a).normalize()

    a, b = sample_vectors(0), sample_vectors(1)
    dot, cross, direction = transform(apply_operations)(make_vec3(a.T), make_vec3(b.T))
    assert_close(dot, np.vecdot(a, b))
    assert_close(to_array(cross), np.cross(a, b))
    assert_close(to_array(direction), (a - b) / np.linalg.norm(a - b, axis=-1, keepdims=True))


def test_normalize_maps_zero_to_zero():
    np.testing.assert_array_equal(to_array(Vec3(0.0, 0.0, 0.0).normalize()), np.zeros(3))


def test_from_quaternion_matches_scipy():
    pose, rotation = sample_pose(0)
    assert_close(to_matrix(pose.axes), rotation.as_matrix())


@pytest.mark.parametrize("z", [(1, 0, 0), (-1, 0, 0), (0, 1, 0), (0, 0, -1), (0.6, 0, 0.8)])
def test_from_z_axis_is_right_handed_and_orthonormal(z):
    matrix = to_matrix(Axes.from_z_axis(make_vec3(np.array(z, float))))
    assert_close(matrix[:, 2], z)
    assert_close(matrix.T @ matrix, np.eye(3))
    assert_close(np.linalg.det(matrix), 1)


def test_compose_matches_scipy():
    (parent, parent_rotation), (child, child_rotation) = sample_pose(0), sample_pose(1)
    pose = parent.compose(child)
    expected_origin = to_array(parent.origin) + parent_rotation.apply(to_array(child.origin))
    assert_close(to_array(pose.origin), expected_origin)
    assert_close(to_matrix(pose.axes), (parent_rotation * child_rotation).as_matrix())


def test_relative_to_inverts_compose():
    (parent, _), (child, _) = sample_pose(0), sample_pose(1)
    actual = parent.compose(child).relative_to(parent)
    assert_close(jax.tree.leaves(actual), jax.tree.leaves(child))


def test_reflect_in_plane_negates_local_z():
    (plane, _), (pose, _) = sample_pose(0), sample_pose(1)
    original, reflected = pose.relative_to(plane), pose.reflect_in_plane(plane).relative_to(plane)
    signs = np.array([1, 1, -1])
    assert_close(to_array(reflected.origin), to_array(original.origin) * signs)
    assert_close(to_matrix(reflected.axes), to_matrix(original.axes) * signs[:, None])
