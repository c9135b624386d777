"""3D vectors, frames and poses in structure-of-arrays layout.

Each component is a separate array, and components broadcast against each other. This avoids a minor
axis of length 3, which vectorizes poorly, and matrix products, which accelerators compute at
reduced precision.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from jax.tree_util import register_dataclass

from mjx_catpol.numerics import arrays as xp
from mjx_catpol.numerics.arrays import Array


@register_dataclass
@dataclass(frozen=True)
class Vec3:
    """A batch of 3D vectors. `*` multiplies by a scalar per vector."""

    x: Array
    y: Array
    z: Array

    def __iter__(self) -> Iterator[Array]:
        return iter((self.x, self.y, self.z))

    def __add__(self, other: Vec3) -> Vec3:
        return Vec3(*(a + b for a, b in zip(self, other, strict=True)))

    def __sub__(self, other: Vec3) -> Vec3:
        return Vec3(*(a - b for a, b in zip(self, other, strict=True)))

    def __neg__(self) -> Vec3:
        return Vec3(*(-a for a in self))

    def __mul__(self, scale: Array) -> Vec3:
        return Vec3(*(a * scale for a in self))

    def scale_by(self, factors: Vec3) -> Vec3:
        """Returns the componentwise product."""
        return Vec3(*(a * b for a, b in zip(self, factors, strict=True)))

    def dot(self, other: Vec3) -> Array:
        """Returns the dot product."""
        return self.x * other.x + self.y * other.y + self.z * other.z

    def cross(self, other: Vec3) -> Vec3:
        """Returns the cross product."""
        (a, b, c), (x, y, z) = self, other
        return Vec3(b * z - c * y, c * x - a * z, a * y - b * x)

    def norm(self) -> Array:
        """Returns the Euclidean length."""
        return xp.sqrt(self.dot(self))

    def inverse_norm(self) -> Array:
        """Returns the reciprocal of the length, which is finite for the zero vector."""
        return xp.rsqrt(self.dot(self) + 1e-30)

    def normalize(self) -> Vec3:
        """Returns the unit vector in the same direction, or zero for the zero vector."""
        return self * self.inverse_norm()

    def reflect(self, normal: Vec3) -> Vec3:
        """Returns the reflection in the plane through the origin with the unit `normal`."""
        return self - normal * (2 * self.dot(normal))


@register_dataclass
@dataclass(frozen=True)
class Axes:
    """The basis vectors of a local frame, in the coordinates of its parent frame."""

    x: Vec3
    y: Vec3
    z: Vec3

    @staticmethod
    def from_quaternion(w: Array, x: Array, y: Array, z: Array) -> Axes:
        """Returns the columns of a unit quaternion's rotation matrix."""
        return Axes(
            Vec3(1 - 2 * (y * y + z * z), 2 * (x * y + w * z), 2 * (x * z - w * y)),
            Vec3(2 * (x * y - w * z), 1 - 2 * (x * x + z * z), 2 * (y * z + w * x)),
            Vec3(2 * (x * z + w * y), 2 * (y * z - w * x), 1 - 2 * (x * x + y * y)),
        )

    @staticmethod
    def from_z_axis(z: Vec3) -> Axes:
        """Completes the unit vector `z` to an orthonormal frame, as MuJoCo's shadow maps do."""
        preferred, fallback = z.cross(Vec3(-1.0, 0.0, 0.0)), z.cross(Vec3(0.0, 1.0, 0.0))
        x = xp.select_tree(preferred.dot(preferred) > 0.01, preferred, fallback).normalize()
        return Axes(x, z.cross(x), z)

    def __iter__(self) -> Iterator[Vec3]:
        return iter((self.x, self.y, self.z))

    def to_local(self, vector: Vec3) -> Vec3:
        """Transforms `vector` from parent to local coordinates."""
        return Vec3(*(axis.dot(vector) for axis in self))

    def to_parent(self, vector: Vec3) -> Vec3:
        """Transforms `vector` from local to parent coordinates."""
        return self.x * vector.x + self.y * vector.y + self.z * vector.z


@register_dataclass
@dataclass(frozen=True)
class Pose:
    """The origin and orientation of a local frame, in the coordinates of its parent frame."""

    origin: Vec3
    axes: Axes

    def transform_point(self, point: Vec3) -> Vec3:
        """Transforms `point` from local to parent coordinates."""
        return self.origin + self.axes.to_parent(point)

    def compose(self, child: Pose) -> Pose:
        """Transforms the pose `child` from local to parent coordinates."""
        return Pose(self.transform_point(child.origin), Axes(*map(self.axes.to_parent, child.axes)))

    def relative_to(self, reference: Pose) -> Pose:
        """Returns this pose in the local coordinates of `reference`, which has the same parent."""
        to_local = reference.axes.to_local
        return Pose(to_local(self.origin - reference.origin), Axes(*map(to_local, self.axes)))

    def reflect_in_plane(self, plane: Pose) -> Pose:
        """Returns the reflection in the local plane z = 0 of `plane`, which flips handedness."""
        normal = plane.axes.z
        origin = plane.origin + (self.origin - plane.origin).reflect(normal)
        return Pose(origin, Axes(*(axis.reflect(normal) for axis in self.axes)))


def make_vec3(components: Array) -> Vec3:
    """Returns the vectors in `components` [3, ...], with constants narrowed to 32 bits."""
    return Vec3(*xp.narrow_dtype(components))
