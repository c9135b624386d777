"""The supported part of `mjCOLLISIONFUNC`: the collision function of each pair of geom types."""

from collections.abc import Callable
from typing import NamedTuple

import mujoco

from mjx_catpol.physics.collision import convex, primitives
from mjx_catpol.physics.collision.geometry import ContactGeometry, Geom


class Collider(NamedTuple):
    """A collision function.

    Attributes:
      collide: Returns the regular contact points, and then the degenerate ones.
      regular_count: Points that exist in a general pose.
      degenerate_count: Points that exist only where the geoms are aligned.
      uses_ccd: Whether MuJoCo finds these contacts by its general convex collision detection.
    """

    collide: Callable[[Geom, Geom], list[ContactGeometry]]
    regular_count: int = 1
    degenerate_count: int = 0
    uses_ccd: bool = False


_SPHERE_CAPSULE = Collider(primitives.collide_sphere_capsule)
_CAPSULE_ELLIPSOID = Collider(convex.collide_capsule_ellipsoid, uses_ccd=True)
_COLLIDERS_BY_NAME = {
    ("plane", "sphere"): Collider(primitives.collide_plane_sphere),
    ("plane", "capsule"): Collider(primitives.collide_plane_capsule, regular_count=2),
    ("plane", "ellipsoid"): Collider(primitives.collide_plane_ellipsoid),
    ("plane", "cylinder"): Collider(primitives.collide_plane_cylinder, regular_count=4),
    ("plane", "box"): Collider(primitives.collide_plane_box, regular_count=4),
    ("sphere", "sphere"): _SPHERE_CAPSULE,
    ("sphere", "capsule"): _SPHERE_CAPSULE,
    ("sphere", "ellipsoid"): _CAPSULE_ELLIPSOID,
    ("sphere", "cylinder"): Collider(primitives.collide_sphere_cylinder),
    ("capsule", "capsule"): Collider(primitives.collide_capsules, degenerate_count=1),
    ("capsule", "ellipsoid"): _CAPSULE_ELLIPSOID,
    ("capsule", "cylinder"): Collider(
        convex.collide_capsule_cylinder, degenerate_count=1, uses_ccd=True
    ),
}


def get_geom_type_name(geom_type: int) -> str:
    """Returns the name that MJCF has for an `mjtGeom` value."""
    return mujoco.mjtGeom(geom_type).name.removeprefix("mjGEOM_").lower()


def get_collider(model: mujoco.MjModel, geom1: int, geom2: int) -> Collider | None:
    """Returns the collider of two geoms, the lower type first, or None if it is unsupported."""
    type1, type2 = map(get_geom_type_name, model.geom_type[[geom1, geom2]])
    return _COLLIDERS_BY_NAME.get((type1, type2))
