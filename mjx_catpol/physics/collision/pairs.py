"""The broad phase, computed once on the host: the pairs of geoms that can ever touch."""

import itertools
from collections.abc import Container, Iterator

import mujoco
import numpy as np

_DISABLE = mujoco.mjtDisableBit
_ROTATIONAL_JOINTS = (int(mujoco.mjtJoint.mjJNT_HINGE), int(mujoco.mjtJoint.mjJNT_BALL))


def find_geom_pairs(
    model: mujoco.MjModel, edited_rows: Container[tuple[str, int]] = ()
) -> list[tuple[int, int]]:
    """Returns the pairs that pass MuJoCo's filters and are within reach, the lower type first.

    Args:
      model: The model.
      edited_rows: The (field, object id) of the rows that differ between episodes.
    """
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    return [
        pair for pair in _filter_geom_pairs(model) if _can_reach(model, data, pair, edited_rows)
    ]


def _filter_geom_pairs(model: mujoco.MjModel) -> Iterator[tuple[int, int]]:
    """Yields the pairs that pass the filters of `mj_collision`."""
    if model.opt.disableflags & (_DISABLE.mjDSBL_CONTACT | _DISABLE.mjDSBL_CONSTRAINT):
        return
    filters_parents = not model.opt.disableflags & _DISABLE.mjDSBL_FILTERPARENT
    weld_parent = model.body_weldid[model.body_parentid]
    contype, conaffinity = model.geom_contype, model.geom_conaffinity
    for geom1, geom2 in itertools.combinations(range(model.ngeom), 2):
        body1, body2 = model.geom_bodyid[[geom1, geom2]]
        weld1, weld2 = model.body_weldid[[body1, body2]]
        is_parent_and_child = (
            weld1 and weld2 and (weld_parent[weld1] == weld2 or weld_parent[weld2] == weld1)
        )
        if (
            (contype[geom1] & conaffinity[geom2] or contype[geom2] & conaffinity[geom1])
            and weld1 != weld2
            and not (is_parent_and_child and filters_parents)
            and (body1 << 16) + body2 not in model.exclude_signature
        ):
            is_ordered = model.geom_type[geom1] <= model.geom_type[geom2]
            yield (geom1, geom2) if is_ordered else (geom2, geom1)


def _can_reach(
    model: mujoco.MjModel,
    data: mujoco.MjData,
    pair: tuple[int, int],
    edited_rows: Container[tuple[str, int]],
) -> bool:
    """Returns false only if no joint angles, in or out of range, make the geoms touch.

    The geoms' centers and the anchors of the rotational joints between them form a chain of rigid
    links. Its ends are no closer than the longest link less all the others.
    """
    ancestors1, ancestors2 = (_list_ancestors(model, model.geom_bodyid[geom]) for geom in pair)
    bodies1 = [body for body in ancestors1 if body not in ancestors2]
    bodies2 = [body for body in ancestors2 if body not in ancestors1]
    joints = [
        *np.flatnonzero(np.isin(model.jnt_bodyid, bodies1))[::-1],
        *np.flatnonzero(np.isin(model.jnt_bodyid, bodies2)),
    ]
    rows = [
        *itertools.product(("body_pos", "body_quat"), bodies1 + bodies2),
        *itertools.product(("geom_pos", "geom_size"), pair),
    ]
    radii = model.geom_rbound[list(pair)] + (model.geom_margin + model.geom_gap)[list(pair)]
    if (
        not model.geom_rbound[list(pair)].all()  # A plane is unbounded.
        or not np.isin(model.jnt_type[joints], _ROTATIONAL_JOINTS).all()
        or any(row in edited_rows for row in rows)
    ):
        return True
    points = [data.geom_xpos[pair[0]], *data.xanchor[joints], data.geom_xpos[pair[1]]]
    link_lengths = np.linalg.norm(np.diff(points, axis=0), axis=1)
    return bool(2 * link_lengths.max() - link_lengths.sum() <= radii.sum())


def _list_ancestors(model: mujoco.MjModel, body: int) -> list[int]:
    """Returns `body` and its ancestors, except the world."""
    return [int(body), *_list_ancestors(model, model.body_parentid[body])] if body else []
