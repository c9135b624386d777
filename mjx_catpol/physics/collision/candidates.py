"""The contacts that a model can ever have, and their parameters, computed once on the host."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from mjx_catpol.numerics.vectors import Axes, Vec3
from mjx_catpol.physics.collision.colliders import Collider, get_collider
from mjx_catpol.physics.collision.geometry import ContactGeometry, Geom
from mjx_catpol.physics.impedance import Softness, make_softness


@dataclasses.dataclass(frozen=True)
class ContactCandidates:
    """One row for each contact point of each geom pair, ordered by collider, point and pair.

    The regular points of all colliders come first, and then the degenerate ones.

    Attributes:
      pairs_by_collider: The geom ids [pairs, 2] that each collider tests.
      start_rows: For each collider, the row of each contact point of its first pair.
      regular_count: The number of regular candidates.
      geom_size: [ngeom, 3].
      geom_rbound: [ngeom], the radius of a bounding sphere, or 0 for a plane.
      geoms: [P, 2], geom ids.
      friction: [P], sliding friction, which is zero where `condim` is 1.
      softness: [P] each.
      invweight: [P], such that the regularizer is invweight (1 - impedance) / impedance.
      dof_signs: [P, V], 1 if the dof moves only the second geom, and -1 if only the first.
    """

    pairs_by_collider: dict[Collider, np.ndarray]
    start_rows: dict[Collider, list[int]]
    regular_count: int
    geom_size: np.ndarray
    geom_rbound: np.ndarray
    geoms: np.ndarray
    friction: np.ndarray
    softness: Softness
    invweight: np.ndarray
    dof_signs: np.ndarray

    def __len__(self) -> int:
        return len(self.geoms)

    def gather_geoms(self, geom_xpos: jax.Array, geom_xmat: jax.Array, ids: np.ndarray) -> Geom:
        """Returns the geoms [len(ids), B], from [ngeom, 3, B] and [ngeom, 3, 3, B]."""
        x, y, z = (
            Vec3(*(geom_xmat[:, row, column][ids] for row in range(3))) for column in range(3)
        )
        pos = Vec3(*(geom_xpos[:, row][ids] for row in range(3)))
        return Geom(pos=pos, axes=Axes(x, y, z), size=Vec3(*self.geom_size[ids].T[..., None]))

    def compute_geometry(self, geom_xpos: jax.Array, geom_xmat: jax.Array) -> ContactGeometry:
        """Returns every candidate's geometry [P, B], from [ngeom, 3, B] and [ngeom, 3, 3, B]."""
        regular, degenerate = [], []
        for collider, pairs in self.pairs_by_collider.items():
            points = collider.collide(
                *(self.gather_geoms(geom_xpos, geom_xmat, x) for x in pairs.T)
            )
            regular += points[: collider.regular_count]
            degenerate += points[collider.regular_count :]
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *regular, *degenerate)


def make_candidates(model: mujoco.MjModel, pairs: Sequence[tuple[int, int]]) -> ContactCandidates:
    """Returns the candidates of supported geom `pairs`, with `mj_contactParam`'s parameters."""
    pairs_by_collider: dict[Collider, list[tuple[int, int]]] = {}
    for pair in pairs:
        collider = get_collider(model, *pair)
        assert collider, f"`check_model` accepted the geoms {pair}"
        pairs_by_collider.setdefault(collider, []).append(pair)
    regular = [key for key in pairs_by_collider for _ in range(key.regular_count)]
    degenerate = [key for key in pairs_by_collider for _ in range(key.degenerate_count)]
    rows: list[tuple[int, int]] = []
    start_rows: dict[Collider, list[int]] = {}
    for collider in regular + degenerate:
        start_rows.setdefault(collider, []).append(len(rows))
        rows += pairs_by_collider[collider]
    geoms = np.array(rows, int).reshape(-1, 2)

    # The geom of higher priority sets the parameters. At equal priority they are mixed.
    priority = model.geom_priority[geoms]
    has_priority = priority == priority.max(1, keepdims=True)
    sources = np.where(has_priority, geoms, geoms[:, ::-1])
    condim = model.geom_condim[sources].max(1)
    friction = np.maximum(model.geom_friction[sources, 0].max(1), mujoco.mjMINMU)
    solref = model.geom_solref[sources]
    solref = np.where((solref[..., :1] > 0).all(1), solref.mean(1), solref.min(1))

    # mj_diagApprox
    bodies = model.geom_bodyid[geoms]
    invweight = model.body_invweight0[bodies, 0].sum(1)
    if model.opt.cone == mujoco.mjtCone.mjCONE_PYRAMIDAL:
        # A frictionless contact is a pyramid whose four edges coincide.
        edge_scale = 2 * friction**2 * (1 + friction**2) / model.opt.impratio
        invweight = invweight * np.where(condim == 1, 4, edge_scale)
    body_dofs = _compute_body_dof_mask(model)
    geom_size = model.geom_size.copy()
    geom_size[model.geom_type == int(mujoco.mjtGeom.mjGEOM_SPHERE), 1:] = 0
    return ContactCandidates(
        pairs_by_collider={key: np.array(value) for key, value in pairs_by_collider.items()},
        start_rows=start_rows,
        regular_count=sum(len(pairs_by_collider[collider]) for collider in regular),
        geom_size=geom_size,
        geom_rbound=model.geom_rbound.copy(),
        geoms=geoms,
        friction=np.where(condim == 1, 0.0, friction),
        softness=make_softness(model.opt, solref, model.geom_solimp[sources].mean(1)),
        invweight=np.maximum(invweight, mujoco.mjMINVAL),
        dof_signs=body_dofs[bodies[:, 1]] - body_dofs[bodies[:, 0]],
    )


def _compute_body_dof_mask(model: mujoco.MjModel) -> np.ndarray:
    """Returns [nbody, V], which is 1 where the dof moves the body and 0 elsewhere."""
    mask = np.zeros((model.nbody, model.nv))
    for body in range(1, model.nbody):
        mask[body] = mask[model.body_parentid[body]] + (model.dof_bodyid == body)
    return mask
