"""Finds the contacts of one environment by a loop over its geom pairs, as a kernel's thread does.

Each collision function then occurs once in the kernel, and runs only for the pairs that are near.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from mjx_catpol.numerics.arrays import apply_if
from mjx_catpol.physics.collision.candidates import ContactCandidates
from mjx_catpol.physics.collision.colliders import Collider
from mjx_catpol.physics.collision.geometry import ContactGeometry, Geom


def fold_active_contacts[T](
    candidates: ContactCandidates,
    geom_xpos: jax.Array,
    geom_xmat: jax.Array,
    add_contact: Callable[[jax.Array, ContactGeometry, T], T],
    initial: T,
) -> T:
    """Returns the left fold of `add_contact` over the contacts whose geoms overlap.

    Args:
      candidates: The model's contact candidates.
      geom_xpos: [ngeom, 3, 1].
      geom_xmat: [ngeom, 3, 3, 1].
      add_contact: Takes a contact's index [] among the candidates, geometry [1, 1] and the total.
      initial: The total without contacts.
    """

    def read_geom(ids: np.ndarray, pair: jax.Array) -> Geom:
        # What all of `ids` have in common, such as the pose of the only plane, stays constant.
        unique_ids, rows = np.unique(ids, return_inverse=True)
        geoms = candidates.gather_geoms(geom_xpos, geom_xmat, unique_ids)
        return jax.tree.map(lambda x: _read_row(x, _read_row(rows, pair))[None], geoms)

    def visit_pair(collider: Collider, starts: list[int], pair: jax.Array, total: T) -> T:
        pairs = candidates.pairs_by_collider[collider]
        first, second = (read_geom(ids, pair) for ids in pairs.T)

        def add_points(total: T) -> T:
            for start, point in zip(starts, collider.collide(first, second), strict=True):
                add_point = functools.partial(add_contact, start + pair, point)
                total = apply_if(point.dist.reshape(()) < 0, add_point, total)
            return total

        radii, offset = candidates.geom_rbound[pairs], second.pos - first.pos
        reach = _read_row(radii.sum(1), pair)
        if radii.all():
            is_near = offset.dot(offset) < reach**2
        else:  # The first geom is a plane.
            is_near = offset.dot(first.axes.z) < reach
        return apply_if(is_near.reshape(()), add_points, total)

    total = initial
    for collider, pairs in candidates.pairs_by_collider.items():
        visit = functools.partial(visit_pair, collider, candidates.start_rows[collider])
        total = jax.lax.fori_loop(0, len(pairs), visit, total)
    return total


def _read_row(array: np.ndarray | jax.Array, index: jax.Array) -> jax.Array:
    return jnp.asarray(array).at[index].get(mode="clip", wrap_negative_indices=False)
