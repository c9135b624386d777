"""The materials, lights and solids that describe a scene to a ray caster."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from enum import IntEnum

from jax.tree_util import register_dataclass

from mjx_catpol.numerics import arrays as xp
from mjx_catpol.numerics.arrays import Array
from mjx_catpol.numerics.vectors import Axes, Pose, Vec3


@register_dataclass
@dataclass(frozen=True)
class Material:
    """The coefficients of OpenGL's fixed-function lighting model."""

    rgb: Vec3
    alpha: Array
    specular: Array
    shininess: Array  # The specular exponent, in [0, 128].
    emission: Array

    def apply_reflectance(self, reflectance: float) -> Material:
        """Returns the material of a reflection: MuJoCo scales `rgb` but not `specular`."""
        return replace(self, rgb=self.rgb * reflectance)


@dataclass(frozen=True)
class LightParams:
    """The constant parameters of a light.

    Attributes:
      ambient: RGB intensity, as are `diffuse` and `specular`.
      is_spot: Whether the light is a spotlight. Otherwise it is directional.
      cos_cutoff: The cosine of a spotlight's half angle.
      exponent: The exponent of a spotlight's angular falloff.
      attenuation: The constant, linear and quadratic coefficients of distance attenuation.
      shadow_half_width: Half the width of the shadow map, at depth 1 for a spotlight. 0 if the
        light casts no shadows.
      shadow_map_size: The shadow map's side, in texels.
    """

    ambient: tuple[float, ...]
    diffuse: tuple[float, ...]
    specular: tuple[float, ...]
    is_spot: bool = False
    cos_cutoff: float = 0.0
    exponent: float = 0.0
    attenuation: tuple[float, ...] = (1.0, 0.0, 0.0)
    shadow_half_width: float = 0.0
    shadow_map_size: int = 0


@register_dataclass
@dataclass(frozen=True)
class Light:
    """A light that points along the z axis of `pose`."""

    pose: Pose
    params: LightParams = field(metadata={"static": True})

    def get_direction_from(self, point: Vec3) -> Vec3:
        """Returns the unit vector from `point` toward the light."""
        return (self.pose.origin - point).normalize() if self.params.is_spot else -self.pose.axes.z

    def reflect_in_plane(self, plane: Pose) -> Light:
        """Returns the light's reflection in the local plane z = 0 of `plane`."""
        return Light(self.pose.reflect_in_plane(plane), self.params)


class ShapeType(IntEnum):
    """The unit shapes. Each solid is one of them, scaled along its own axes."""

    CAPSULE = 0  # The points within 1 of a segment of the z axis; also spheres and ellipsoids.
    CYLINDER = 1
    BOX = 2


@register_dataclass
@dataclass(frozen=True)
class Shape:
    """A batch of scaled unit shapes.

    Attributes:
      center: The position.
      inverse_axes: Each axis divided by its radius, so that `to_local` maps to the unit shape.
      half_length: Half the length of a capsule's segment, in radii.
      shape_type: A `ShapeType` value.
      possible_types: The values that occur in `shape_type`. Only their code is traced.
    """

    center: Vec3
    inverse_axes: Axes
    half_length: Array
    shape_type: Array
    possible_types: tuple[ShapeType, ...] = field(metadata={"static": True})


@register_dataclass
@dataclass(frozen=True)
class Capsule:
    """The points within `radius` of the segment `center` ± `half_length` * `axis`."""

    center: Vec3
    axis: Vec3
    half_length: Array
    radius: Array


@register_dataclass
@dataclass(frozen=True)
class Solids:
    """The non-planar geoms, the sites and the tendon segments, in camera space.

    Leaves are [G, B], or [2 G, B] with a mirror: row G + i is the reflection of row i.

    Attributes:
      shape: The exact geometry.
      bounds: Bounding capsules, which are exact for spheres and capsules.
      material: The surface materials.
    """

    shape: Shape
    bounds: Capsule
    material: Material

    @property
    def frame_count(self) -> int:
        """The batch size B."""
        return self.bounds.center.x.shape[1]


@register_dataclass
@dataclass(frozen=True)
class Uniforms:
    """The per-frame values that all pixels share. Leaves are [B], or scalars if constant.

    Attributes:
      camera_axes: The camera's orientation, in world space.
      lights: The active lights, in camera space.
      plane_poses: The poses of the visible planes, in camera space.
    """

    camera_axes: Axes
    lights: tuple[Light, ...]
    plane_poses: tuple[Pose, ...]

    @property
    def shadow_lights(self) -> list[Light]:
        """The lights that cast shadows."""
        return [light for light in self.lights if light.params.shadow_half_width]


def make_solids(
    pose: Pose,
    material: Material,
    *,
    radii: Vec3,
    half_length: Array,
    shape_type: Array,
    possible_types: tuple[ShapeType, ...],
) -> Solids:
    """Returns solids with their bounding capsules.

    Args:
      pose: The poses, in camera space.
      material: The surface materials.
      radii: The scale of the unit shape along each local axis.
      half_length: Half the length of a capsule's segment; 0 for other geoms.
      shape_type: `ShapeType` values.
      possible_types: The values that occur in `shape_type`.
    """
    inverse_axes = Axes(*(axis * (1 / r) for axis, r in zip(pose.axes, radii, strict=True)))
    max_xy_radius = xp.maximum(radii.x, radii.y)
    is_capsule = shape_type == int(ShapeType.CAPSULE)
    is_box = shape_type == int(ShapeType.BOX)
    radius = xp.where(is_box, xp.sqrt(radii.x**2 + radii.y**2), max_xy_radius)
    radius = xp.where(is_capsule, xp.maximum(max_xy_radius, radii.z), radius)
    bounds = Capsule(
        center=pose.origin,
        axis=pose.axes.z,
        half_length=xp.where(is_capsule, half_length, radii.z),
        radius=radius,
    )
    shape = Shape(
        center=pose.origin,
        inverse_axes=inverse_axes,
        half_length=half_length / radii.z,
        shape_type=shape_type,
        possible_types=possible_types,
    )
    return Solids(shape, bounds, material)
