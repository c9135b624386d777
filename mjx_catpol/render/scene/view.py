"""The view transform: from a batch of body poses to primitives in camera space."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import mujoco
import numpy as np

from mjx_catpol.numerics import arrays as xp
from mjx_catpol.numerics.arrays import Array
from mjx_catpol.numerics.batching import stack_trees
from mjx_catpol.numerics.vectors import Axes, Pose, Vec3, make_vec3
from mjx_catpol.render.scene import elements
from mjx_catpol.render.scene.elements import Edit, Element, GeomType
from mjx_catpol.render.scene.primitives import (
    Light,
    Material,
    ShapeType,
    Solids,
    Uniforms,
    make_solids,
)
from mjx_catpol.render.scene.tendons import Tendon, find_tendons
from mjx_catpol.render.scene.world import World, find_dynamic_bodies

_SAMPLE_STDDEV = 0.2  # Of each joint, in radians or meters.
_HEADLIGHT_POSE = Pose(make_vec3(np.zeros(3)), Axes(*map(make_vec3, np.diag([1.0, -1.0, -1.0]))))


class SceneInputs(NamedTuple):
    """The values that determine a batch of frames."""

    xpos: Array  # [B, nbody, 3]
    xquat: Array  # [B, nbody, 4]
    edits: Mapping[Edit, Array]  # [B, 3] each


class _Instances(NamedTuple):
    """The arguments of `make_solids` for a group of solids. Leaves broadcast to [G, B]."""

    pose: Pose
    radii: Vec3
    half_length: Array
    material: Material


type _Rows = Array | slice  # One row [1] of a group of solids, or all of them.


def _split_row(row: Array | None, row_counts: Sequence[int]) -> list[_Rows]:
    """Returns the rows of each group that `_concatenate_trees` needs to compute `row`."""
    if row is None:
        return [slice(None)] * len(row_counts)
    starts = itertools.accumulate(row_counts, initial=0)
    return [xp.clip(row - start, 0, n - 1) for start, n in zip(starts, row_counts, strict=False)]


def _concatenate_trees[T](
    trees: Sequence[T], row_counts: Sequence[int], frame_count: int, row: Array | None
) -> T:
    """Concatenates leaves along rows. A scalar that is equal in all `trees` remains a scalar.

    Given `row` [1], each tree has only one row, and the result is that row of the concatenation.
    """
    if row is not None:
        result = trees[0]
        for start, tree in zip(itertools.accumulate(row_counts), trees[1:], strict=False):
            result = xp.select_tree(row >= start, tree, result)
        return result
    shapes = [(row_count, frame_count) for row_count in row_counts]

    def concatenate_leaves(*leaves: Array) -> Array:
        if all(np.ndim(x) == 0 and x == leaves[0] for x in leaves):
            return leaves[0]
        return xp.concatenate(xp.apply_fusion_barrier(list(map(xp.broadcast_to, leaves, shapes))))

    return xp.apply_fusion_barrier(jax.tree.map(concatenate_leaves, *trees))


class SceneModel:
    """The constant description of what one camera of a model renders.

    Solids are ordered as geoms, then sites, then tendon segments.

    Attributes:
      model: The MuJoCo model.
      camera_id: The index of the camera.
      edited: The per-episode edits that affect the image.
      edited_values: The entries of `edited` that have a value in `SceneInputs.edits`.
      planes: The visible planes.
      mirror_index: The index in `planes` of the reflective plane, or None.
      znear: The depth of the near clipping plane.
      zfar: The depth of the far clipping plane.
      solid_count: G, the number of solids excluding reflections.
      row_count: The number of solids including reflections.
      geom_types: [G] the MuJoCo type of each solid.
      is_dynamic: [G] whether a solid's world pose or size can differ between frames.
      is_opaque: [G] whether a solid is rendered without blending.
    """

    def __init__(self, model: mujoco.MjModel, camera: int | str, edited: Sequence[Edit]) -> None:
        """Reads `model`, and raises a `UserError` if it uses an unsupported feature."""
        self.model = model
        self.camera_id = elements.resolve_camera_id(model, camera)
        self.edited = elements.filter_visual_edits(model, self.camera_id, edited)
        self.edited_values = [key for key in self.edited if not key[0].startswith("body_")]
        self.planes, self._rigid_elements = elements.find_planes_and_solids(model)
        self.mirror_index = next((i for i, p in enumerate(self.planes) if p.is_reflective), None)
        self.znear = float(model.vis.map.znear * model.stat.extent)
        self.zfar = float(model.vis.map.zfar * model.stat.extent)
        self._tendons = find_tendons(model)
        self._light_params = elements.read_light_params(model)
        self._is_body_dynamic = find_dynamic_bodies(model, self.edited)
        self._default_data = mujoco.MjData(model)
        mujoco.mj_kinematics(model, self._default_data)
        mujoco.mj_comPos(model, self._default_data)

        rigid = self._rigid_elements
        segments = [tendon.element for tendon in self._tendons for _ in range(tendon.segment_count)]
        self.solid_count = len(rigid) + len(segments)
        if not self.solid_count:
            elements.raise_unsupported("a model without a visible solid")
        self.row_count = self.solid_count * (1 if self.mirror_index is None else 2)
        self.geom_types = [GeomType(element.read_field(model, "type")) for element in rigid]
        self.geom_types += [GeomType.mjGEOM_CAPSULE] * len(segments)
        self.is_dynamic = np.array([*map(self._is_element_dynamic, rigid)] + [True] * len(segments))
        self.is_opaque = np.array([element.is_opaque for element in rigid + segments])

    def get_default_inputs(self) -> SceneInputs:
        """Returns one frame of the unedited model at `qpos0`, as NumPy arrays."""
        return stack_trees([self._read_inputs(self._default_data)])

    def sample_inputs(self, frame_count: int) -> SceneInputs:
        """Returns frames of the unedited model at seeded poses around `qpos0`, as NumPy arrays."""
        model, data, rng = self.model, mujoco.MjData(self.model), np.random.default_rng(0)
        frames = []
        for _ in range(frame_count):
            data.qpos = model.qpos0
            mujoco.mj_integratePos(model, data.qpos, rng.normal(size=model.nv), _SAMPLE_STDDEV)
            mujoco.mj_kinematics(model, data)
            frames.append(self._read_inputs(data))
        return stack_trees(frames)

    def transform_to_camera(
        self, inputs: SceneInputs, row: Array | None = None
    ) -> tuple[Uniforms, Solids]:
        """Returns the lights, planes and solids of a batch of frames, in camera space.

        Args:
          inputs: [B] the frames.
          row: [1] the only row of `Solids` to compute, whose leaves then broadcast to [1, B].
        """
        xpos, xquat, edits = xp.apply_fusion_barrier(
            (inputs.xpos.T, inputs.xquat.T, {key: value.T for key, value in inputs.edits.items()})
        )
        world = World(self.model, self._default_data, self._is_body_dynamic, xpos, xquat, edits)
        camera_pose = xp.apply_fusion_barrier(world.compute_camera_pose(self.camera_id))
        uniforms = self._compute_uniforms(world, camera_pose)
        return uniforms, self._compute_solids(world, camera_pose, uniforms, row)

    def _read_inputs(self, data: mujoco.MjData) -> SceneInputs:
        edits = {key: getattr(self.model, key[0])[key[1]] for key in self.edited_values}
        return jax.tree.map(np.float32, SceneInputs(data.xpos, data.xquat, edits))

    def _is_element_dynamic(self, element: Element) -> bool:
        is_edited = any(element.get_field_key(name) in self.edited for name in ("pos", "size"))
        return is_edited or bool(self._is_body_dynamic[element.read_field(self.model, "bodyid")])

    def _compute_uniforms(self, world: World, camera_pose: Pose) -> Uniforms:
        def compute_light_pose(light_id: int) -> Pose:
            if light_id == elements.HEADLIGHT_ID:
                return _HEADLIGHT_POSE
            return world.compute_light_pose(light_id).relative_to(camera_pose)

        lights = tuple(Light(compute_light_pose(i), p) for i, p in self._light_params.items())
        plane_poses = tuple(
            world.compute_attached_pose("geom", plane.index).relative_to(camera_pose)
            for plane in self.planes
        )
        return xp.apply_fusion_barrier(Uniforms(camera_pose.axes, lights, plane_poses))

    def _compute_solids(
        self, world: World, camera_pose: Pose, uniforms: Uniforms, row: Array | None
    ) -> Solids:
        frame_count = world.xpos.shape[-1]
        index = None if row is None else row % self.solid_count  # Of the solid or its original.
        rigid_counts = [len(self._rigid_elements)] if self._rigid_elements else []
        row_counts = rigid_counts + [tendon.segment_count for tendon in self._tendons]
        group_rows = iter(_split_row(index, row_counts))
        groups = [self._compute_rigid_instances(world, next(group_rows)) for _ in rigid_counts]
        for tendon, rows in zip(self._tendons, group_rows, strict=True):
            groups.append(self._compute_tendon_instances(world, tendon, rows))
        groups = [group._replace(pose=group.pose.relative_to(camera_pose)) for group in groups]
        instances = _concatenate_trees(groups, row_counts, frame_count, index)

        copies = [(instances.pose, instances.material)]
        if self.mirror_index is not None:
            pose = instances.pose.reflect_in_plane(uniforms.plane_poses[self.mirror_index])
            reflectance = self.planes[self.mirror_index].reflectance
            copies.append((pose, instances.material.apply_reflectance(reflectance)))
        shape_types = np.array([elements.SHAPE_TYPES[t] for t in self.geom_types], np.int32)
        possible_types = tuple(map(ShapeType, np.unique(shape_types).tolist()))
        shape_type: Array = shape_types[0]
        if len(possible_types) > 1:
            shape_type = xp.take_rows(shape_types[:, None], slice(None) if row is None else index)
        solids = [
            make_solids(
                pose,
                material,
                radii=instances.radii,
                half_length=instances.half_length,
                shape_type=shape_type,
                possible_types=possible_types,
            )
            for pose, material in copies
        ]
        return _concatenate_trees(solids, [self.solid_count] * len(solids), frame_count, row)

    def _compute_rigid_instances(self, world: World, rows: _Rows) -> _Instances:
        """Returns the geoms and sites, in world space."""
        rigid = self._rigid_elements

        def read_constant(name: str) -> Array:
            return xp.narrow_dtype([element.read_field(self.model, name) for element in rigid])

        def read_editable(name: str) -> Vec3:
            return world.read_rows([element.get_field_key(name) for element in rigid])

        def has_type(*geom_types: mujoco.mjtGeom) -> Array:
            return np.array([t in geom_types for t in self.geom_types[: len(rigid)]])[:, None]

        local_axes = Axes.from_quaternion(*read_constant("quat").T[:, :, None])
        local_pose = Pose(read_editable("pos"), local_axes)
        size = read_editable("size")
        has_three_sizes = has_type(GeomType.mjGEOM_ELLIPSOID, GeomType.mjGEOM_BOX)
        is_cylinder = has_type(GeomType.mjGEOM_CYLINDER)
        z_radius = xp.where(has_three_sizes, size.z, xp.where(is_cylinder, size.y, size.x))
        half_length = xp.where(has_type(GeomType.mjGEOM_CAPSULE), size.y, 0.0)
        local = _Instances(
            pose=local_pose,
            radii=Vec3(size.x, xp.where(has_three_sizes, size.y, size.x), z_radius),
            half_length=half_length,
            material=elements.stack_materials(rigid),
        )
        local, body_id = xp.take_rows((local, read_constant("bodyid")), rows)
        pose = world.get_body_pose(body_id).compose(local.pose)
        return local._replace(pose=xp.apply_fusion_barrier(pose))

    def _compute_tendon_instances(self, world: World, tendon: Tendon, rows: _Rows) -> _Instances:
        """Returns one capsule per segment of `tendon`, in world space."""
        start, end, rgb = tendon.compute_segments(world)
        start, end = xp.take_rows((start, end), rows)
        return _Instances(
            pose=Pose((start + end) * 0.5, Axes.from_z_axis((end - start).normalize())),
            radii=make_vec3([tendon.element.read_field(self.model, "width")] * 3),
            half_length=(end - start).norm() * 0.5,
            material=replace(elements.stack_materials([tendon.element]), rgb=rgb),
        )
