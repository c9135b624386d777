"""World poses of geoms, sites, cameras and lights, as `mj_kinematics` and `mj_camlight` give them.

Static poses are returned as NumPy scalars, which is how callers detect that they are constant.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import mujoco
import numpy as np

from mjx_catpol.numerics import arrays as xp
from mjx_catpol.numerics.arrays import Array
from mjx_catpol.numerics.vectors import Axes, Pose, Vec3, make_vec3
from mjx_catpol.render.scene.elements import Edit

_Mode = mujoco.mjtCamLight


def _make_subtree_mask(model: mujoco.MjModel, is_root: np.ndarray) -> np.ndarray:
    """Extends the mask `is_root` [nbody] to all descendants."""
    mask = is_root.copy()
    for body_id in range(1, model.nbody):
        mask[body_id] |= mask[model.body_parentid[body_id]]
    return mask


def find_dynamic_bodies(model: mujoco.MjModel, edited: Sequence[Edit]) -> np.ndarray:
    """Returns the mask [nbody] of bodies that a joint, mocap or an entry of `edited` can move."""
    is_dynamic = (model.body_jntnum > 0) | (model.body_mocapid >= 0)
    is_dynamic[[row for name, row in edited if name.startswith("body_")]] = True
    return _make_subtree_mask(model, is_dynamic)


@dataclass(frozen=True)
class World:
    """A model with a batch of body poses.

    Attributes:
      model: The MuJoCo model.
      default_data: The kinematics at `qpos0`, which hold for static bodies in every frame.
      is_body_dynamic: [nbody] bool.
      xpos: [3, nbody, B] body positions.
      xquat: [4, nbody, B] body orientations.
      edits: [3, B] values that override rows of the model.
    """

    model: mujoco.MjModel
    default_data: mujoco.MjData
    is_body_dynamic: np.ndarray
    xpos: Array
    xquat: Array
    edits: Mapping[Edit, Array]

    def read_row(self, name: str, row: int) -> Vec3:
        """Returns a row of the model field `name`: [B] if it is edited, and constant otherwise."""
        return make_vec3(self.edits.get((name, row), getattr(self.model, name)[row]))

    def read_rows(self, keys: Sequence[Edit]) -> Vec3:
        """Returns G rows of model fields: [G, B] if any is edited, and [G, 1] otherwise."""
        defaults = np.array([getattr(self.model, name)[row] for name, row in keys])
        values = make_vec3(defaults.T[:, :, None])
        for i, key in enumerate(keys):
            if key in self.edits:
                is_edited_row = np.arange(len(keys))[:, None] == i
                values = xp.select_tree(is_edited_row, self.read_row(*key), values)
        return values

    def get_body_pose(self, body_id: Array) -> Pose:
        """Returns poses [G, B] for `body_id` [G], or a pose [B] or constant for a scalar."""
        if np.ndim(body_id) == 0 and not self.is_body_dynamic[body_id]:
            xpos = self.default_data.xpos[body_id]
            xquat = xp.narrow_dtype(self.default_data.xquat[body_id])
        else:
            xpos, xquat = xp.apply_fusion_barrier((self.xpos[:, body_id], self.xquat[:, body_id]))
        return Pose(make_vec3(xpos), Axes.from_quaternion(*xquat))

    def compute_attached_pose(self, prefix: Literal["geom", "site", "cam"], index: int) -> Pose:
        """Returns the pose of a geom, site or camera that is fixed to its body."""
        quat = xp.narrow_dtype(getattr(self.model, f"{prefix}_quat")[index])
        local_pose = Pose(self.read_row(f"{prefix}_pos", index), Axes.from_quaternion(*quat))
        body_id = getattr(self.model, f"{prefix}_bodyid")[index]
        return self.get_body_pose(body_id).compose(local_pose)

    def compute_subtree_com(self, root_id: int) -> Vec3:
        """Returns the center of mass of the body `root_id` and its descendants."""
        model = self.model
        (body_ids,) = np.nonzero(_make_subtree_mask(model, np.arange(model.nbody) == root_id))
        mass = model.body_mass[body_ids]
        if not self.is_body_dynamic[body_ids].any():
            return make_vec3(self.default_data.subtree_com[root_id])
        if not mass.any():
            return self.get_body_pose(root_id).transform_point(make_vec3(model.body_ipos[root_id]))
        ipos = make_vec3(model.body_ipos[body_ids].T[:, :, None])
        xipos = self.get_body_pose(body_ids).transform_point(ipos)
        weight = xp.narrow_dtype(mass / mass.sum())[:, None]
        # Averaging offsets from one body preserves precision far from the origin.
        com = Vec3(*(c[-1] + xp.sum_leading_axis((c - c[-1]) * weight) for c in xipos))
        return xp.apply_fusion_barrier(com)

    def compute_camera_pose(self, camera_id: int) -> Pose:
        """Returns the pose of a camera in any mode. Its view direction is the negative z axis."""
        if (origin := self._compute_tracking_position("cam", camera_id)) is not None:
            rotation = self.model.cam_mat0[camera_id].reshape(3, 3)
            return Pose(origin, Axes(*map(make_vec3, rotation.T)))
        pose = self.compute_attached_pose("cam", camera_id)
        if (target := self._compute_target_position("cam", camera_id)) is None:
            return pose
        z = (pose.origin - target).normalize()
        x = Vec3(0.0, 0.0, 1.0).cross(z)
        x = xp.select_tree(x.dot(x) > 0, x.normalize(), Vec3(1.0, 0.0, 0.0))
        return Pose(pose.origin, Axes(x, z.cross(x), z))

    def compute_light_pose(self, light_id: int) -> Pose:
        """Returns the pose of a light in any mode. Its direction is the positive z axis."""
        if (origin := self._compute_tracking_position("light", light_id)) is not None:
            direction = make_vec3(self.model.light_dir0[light_id])
        else:
            body_pose = self.get_body_pose(self.model.light_bodyid[light_id])
            origin = body_pose.transform_point(self.read_row("light_pos", light_id))
            direction = body_pose.axes.to_parent(self.read_row("light_dir", light_id))
            if (target := self._compute_target_position("light", light_id)) is not None:
                direction = target - origin
        return Pose(origin, Axes.from_z_axis(direction.normalize()))

    def _compute_tracking_position(self, prefix: str, index: int) -> Vec3 | None:
        """Returns the position of a camera or light in a tracking mode, or None in other modes."""
        mode = getattr(self.model, f"{prefix}_mode")[index]
        body_id = getattr(self.model, f"{prefix}_bodyid")[index]
        if mode == _Mode.mjCAMLIGHT_TRACK:
            return self.get_body_pose(body_id).origin + self.read_row(f"{prefix}_pos0", index)
        if mode == _Mode.mjCAMLIGHT_TRACKCOM:
            return self.compute_subtree_com(body_id) + self.read_row(f"{prefix}_poscom0", index)
        return None

    def _compute_target_position(self, prefix: str, index: int) -> Vec3 | None:
        """Returns the position of a camera's or light's target, or None if it has none."""
        mode = getattr(self.model, f"{prefix}_mode")[index]
        body_id = getattr(self.model, f"{prefix}_targetbodyid")[index]
        if body_id >= 0 and mode == _Mode.mjCAMLIGHT_TARGETBODY:
            return self.get_body_pose(body_id).origin
        if body_id >= 0 and mode == _Mode.mjCAMLIGHT_TARGETBODYCOM:
            return self.compute_subtree_com(body_id)
        return None
