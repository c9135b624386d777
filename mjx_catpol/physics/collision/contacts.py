"""Contact constraints (`mj_instantiateContact`), with the active ones in the first slots."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from flax import struct

from mjx_catpol.numerics.arrays import apply_fusion_barrier, apply_if
from mjx_catpol.numerics.linalg import multiply_matrix_vector
from mjx_catpol.numerics.vectors import Vec3
from mjx_catpol.physics.collision.candidates import ContactCandidates
from mjx_catpol.physics.collision.geometry import ContactGeometry
from mjx_catpol.physics.collision.sweep import fold_active_contacts
from mjx_catpol.physics.impedance import Parameter

# The limit on simultaneous contacts in one environment. More make its state NaN, a counted fault.
MAX_CONTACTS = 32


class ContactSlots(struct.PyTreeNode):
    """The constraint of each slot. An empty slot has zero `efc_D`, and so no force.

    Axis 1 of `efc_J`, `efc_aref` and `frame` indexes the normal and the two tangents.
    """

    efc_J: jax.Array  # [S, 3, V, B], along `frame`
    efc_aref: jax.Array  # [S, 3, B], the reference acceleration
    efc_D: jax.Array  # [S, B], the inverse regularizer
    mu: jax.Array  # [S, B], the friction coefficient of the regularized cone
    pos: jax.Array  # [S, 3, B]
    frame: jax.Array  # [S, 3, 3, B], with the tangents scaled for the friction cone
    candidate: jax.Array  # [S, B], an index into the candidates


class SlotBlock(NamedTuple):
    """A range of consecutive slots."""

    start: jax.Array | int
    size: int

    def read_rows[T](self, tree: T) -> T:
        """Returns the block's rows of each [S, ...] array in `tree`."""

        def read_leaf(array: jax.Array) -> jax.Array:
            if isinstance(self.start, int):
                return array[self.start : self.start + self.size]
            return jax.lax.dynamic_slice_in_dim(array, self.start, self.size)

        return jax.tree.map(read_leaf, tree)

    def write_rows[T](self, tree: T, rows: T) -> T:
        """Returns `tree` with the block's rows of each [S, ...] array replaced by `rows`."""

        def write_leaf(array: jax.Array, update: jax.Array) -> jax.Array:
            if isinstance(self.start, int):
                rest = array[self.start + self.size :]
                return jnp.concatenate([array[: self.start], update, rest])
            return jax.lax.dynamic_update_slice_in_dim(array, update, self.start, 0)

        return jax.tree.map(write_leaf, tree, rows)


class Contacts(struct.PyTreeNode):
    """The contacts of a tile.

    Attributes:
      slots: Either one for each candidate, or the active contacts compacted into the first ones.
      count: [B], the number of active contacts.
      block_size: Slots that are processed together. Without compaction, the regular candidates.
      has_degenerate: [], whether any degenerate candidate is active. None if slots are compacted.
    """

    slots: ContactSlots
    count: jax.Array
    block_size: int = struct.field(pytree_node=False)
    has_degenerate: jax.Array | None = None

    def sum_blocks[T](self, add_block: Callable[[T, SlotBlock], T], initial: T) -> T:
        """Returns `initial` plus the terms of the blocks that any environment uses.

        Args:
          add_block: Adds a block's term to a total, or writes its rows where the total has zeros.
          initial: The total without contacts.
        """
        slot_count, block_size = len(self.slots.efc_D), self.block_size
        if not slot_count:
            return initial
        if self.has_degenerate is None:
            return _fold_used_blocks(add_block, initial, self.count, slot_count, block_size)
        total = add_block(initial, SlotBlock(start=0, size=block_size))
        if slot_count == block_size:
            return total
        # The total stays outside the conditional, where the compiler knows its zeros.
        zeros = jax.tree.map(jnp.zeros_like, initial)
        block = SlotBlock(start=block_size, size=slot_count - block_size)
        term = apply_if(self.has_degenerate, lambda zeros: add_block(zeros, block), zeros)
        return jax.tree.map(jnp.add, total, term)


def _fold_used_blocks[T](
    update_fn: Callable[[T, SlotBlock], T],
    initial: T,
    count: jax.Array,
    slot_count: int,
    block_size: int,
) -> T:
    """Returns the left fold of `update_fn` over the blocks that hold `count` [B] contacts."""
    if slot_count == block_size:
        return update_fn(initial, SlotBlock(start=0, size=block_size))

    def visit_block(index: jax.Array, value: T) -> T:
        return update_fn(value, SlotBlock(start=index * block_size, size=block_size))

    block_count = (jnp.minimum(count.max(), slot_count) + block_size - 1) // block_size
    return jax.lax.fori_loop(0, block_count, visit_block, initial)


def is_compacted(candidates: ContactCandidates, block_size: int) -> bool:
    """Returns whether there are too many candidates for each to have its own slot."""
    return candidates.regular_count > block_size


def make_contacts(
    candidates: ContactCandidates,
    option: mujoco.MjOption,
    *,
    block_size: int,
    is_thread: bool,
    geom_xpos: jax.Array,
    geom_xmat: jax.Array,
    cdof: jax.Array,
    cdof_origin: jax.Array,
    qvel: jax.Array,
) -> Contacts:
    """Returns the contacts of a tile.

    Args:
      candidates: The model's contact candidates.
      option: The model's options.
      block_size: Slots that are processed together. If the regular candidates fit in one block,
        each candidate has its own slot; otherwise the active ones are compacted.
      is_thread: Whether the tile is the one environment of a kernel's thread, which finds and
        processes compacted contacts one at a time.
      geom_xpos: [ngeom, 3, B].
      geom_xmat: [ngeom, 3, 3, B].
      cdof: [V, 6, B], each dof's motion axis.
      cdof_origin: [V, 3, B], the point that `cdof` is expressed at.
      qvel: [V, B].
    """
    dof_count, batch_size = qvel.shape

    def make_empty_slots(slot_count: int) -> ContactSlots:
        return ContactSlots(
            efc_J=jnp.zeros((slot_count, 3, dof_count, batch_size)),
            efc_aref=jnp.zeros((slot_count, 3, batch_size)),
            efc_D=jnp.zeros((slot_count, batch_size)),
            mu=jnp.zeros((slot_count, batch_size)),
            pos=jnp.zeros((slot_count, 3, batch_size)),
            frame=jnp.zeros((slot_count, 3, 3, batch_size)),
            candidate=jnp.zeros((slot_count, batch_size), int),
        )

    if not len(candidates):
        return Contacts(slots=make_empty_slots(0), count=jnp.zeros(batch_size, int), block_size=0)
    make_slots = functools.partial(
        _make_slots, candidates, option, cdof=cdof, cdof_origin=cdof_origin, qvel=qvel
    )
    capacity = min(len(candidates), MAX_CONTACTS)
    if is_compacted(candidates, block_size) and is_thread:
        return _sweep_contacts(
            candidates, geom_xpos, geom_xmat, make_slots, make_empty_slots(capacity)
        )
    geometry = apply_fusion_barrier(candidates.compute_geometry(geom_xpos, geom_xmat))
    if is_compacted(candidates, block_size):
        slot_count = block_size * math.ceil(capacity / block_size)
        return _compact_contacts(geometry, make_slots, make_empty_slots(slot_count), block_size)

    def make_own_slots(rows: slice) -> ContactSlots:
        # Constant indices expose the zeros of the Jacobians.
        indices = np.arange(len(candidates))[rows, None]
        slots = make_slots(indices, jax.tree.map(lambda x: x[rows], geometry))
        return slots.replace(
            efc_D=jnp.where(geometry.dist[rows] < 0, slots.efc_D, 0),
            candidate=indices + jnp.zeros(batch_size, int),
        )

    regular_count, is_active = candidates.regular_count, geometry.dist < 0
    slots, has_degenerate = make_own_slots(slice(regular_count)), is_active[regular_count:].any()
    if len(candidates) > regular_count:
        degenerate_slots = apply_if(
            has_degenerate,
            lambda _: make_own_slots(slice(regular_count, None)),
            make_empty_slots(len(candidates) - regular_count),
        )
        slots = jax.tree.map(lambda *arrays: jnp.concatenate(arrays), slots, degenerate_slots)
    return Contacts(slots, is_active.sum(0), regular_count, has_degenerate)


def _compact_contacts(
    geometry: ContactGeometry,
    make_slots: Callable[[jax.Array, ContactGeometry], ContactSlots],
    empty_slots: ContactSlots,
    block_size: int,
) -> Contacts:
    """Returns the active contacts of `geometry` [P, B] in the first of `empty_slots`."""
    candidate_count, dtype = len(geometry.dist), geometry.dist.dtype
    cumulative_count = np.tri(candidate_count) @ (geometry.dist < 0).astype(dtype)  # [P, B]
    count = cumulative_count[-1].astype(int)

    def fill_block(slots: ContactSlots, block: SlotBlock) -> ContactSlots:
        slot_index = (block.start + jnp.arange(block_size))[:, None]
        indices = jnp.minimum((cumulative_count[:, None] <= slot_index).sum(0), candidate_count - 1)
        selected = jax.tree.map(lambda x: jnp.take_along_axis(x, indices, 0, mode="clip"), geometry)
        rows = make_slots(apply_fusion_barrier(indices), apply_fusion_barrier(selected))
        rows = rows.replace(efc_D=jnp.where(slot_index < count, rows.efc_D, 0))
        return block.write_rows(slots, rows)

    slots = _fold_used_blocks(fill_block, empty_slots, count, len(empty_slots.efc_D), block_size)
    return Contacts(slots=slots, count=count, block_size=block_size)


def _sweep_contacts(
    candidates: ContactCandidates,
    geom_xpos: jax.Array,
    geom_xmat: jax.Array,
    make_slots: Callable[[jax.Array, ContactGeometry], ContactSlots],
    empty_slots: ContactSlots,
) -> Contacts:
    """Returns the active contacts of one environment in the first of `empty_slots`."""
    slot_count = len(empty_slots.efc_D)

    def append_contact(index: jax.Array, point: ContactGeometry, carry: Any) -> Any:
        count, found = carry
        row = (index.astype(int).reshape(1, 1), point)
        return count + 1, SlotBlock(start=count, size=1).write_rows(found, row)

    # Rows that are never read stay uninitialized, which saves the thread thousands of stores.
    column = jnp.empty_like(empty_slots.efc_D)
    vector = Vec3(column, column, column)
    found = jnp.empty_like(empty_slots.candidate), ContactGeometry(column, vector, vector, vector)
    count, found = fold_active_contacts(
        candidates, geom_xpos, geom_xmat, append_contact, (jnp.zeros((), int), found)
    )

    # A separate loop, so that the threads of a warp build their n-th contacts together.
    def fill_slot(slots: ContactSlots, block: SlotBlock) -> ContactSlots:
        return block.write_rows(slots, make_slots(*block.read_rows(found)))

    slots = empty_slots.replace(efc_J=jnp.empty_like(empty_slots.efc_J))
    slots = _fold_used_blocks(fill_slot, slots, count, slot_count, block_size=1)
    return Contacts(slots=slots, count=count[None], block_size=1)


def _make_slots(
    candidates: ContactCandidates,
    option: mujoco.MjOption,
    indices: Any,
    geometry: ContactGeometry,
    *,
    cdof: jax.Array,
    cdof_origin: jax.Array,
    qvel: jax.Array,
) -> ContactSlots:
    """Returns the constraints of the candidates at `indices`, [block_size, B or 1]."""

    def gather_parameter(values: np.ndarray) -> Parameter:
        # Most parameters are equal for all candidates, and then become constants.
        if (values == values[0]).all():
            return float(values[0])
        return jnp.asarray(values).at[indices].get(mode="clip")

    # mju_makeFrame
    friction = gather_parameter(candidates.friction) + jnp.zeros_like(geometry.dist)
    is_elliptic = option.cone == mujoco.mjtCone.mjCONE_ELLIPTIC
    tangent_scale = (friction > 0) * option.impratio**0.5 if is_elliptic else friction
    normal = geometry.normal
    # Cross products keep a tangent that is nearly parallel to the normal orthogonal to it.
    tangent = normal.cross(geometry.tangent.cross(normal))
    tangent = tangent * jax.lax.rsqrt(tangent.dot(tangent))
    axes = (normal, tangent * tangent_scale, normal.cross(tangent) * tangent_scale)
    frame = jnp.stack([jnp.stack([*axis], 1) for axis in axes], 1)
    frame, pos = apply_fusion_barrier((frame, jnp.stack([*geometry.pos], 1)))

    # mj_jacDifPair
    angular, linear = (Vec3(*(cdof[:, start + i] for i in range(3))) for start in (0, 3))
    offset = Vec3(*(pos[:, i, None] - cdof_origin[:, i] for i in range(3)))
    dof_signs = jnp.asarray(candidates.dof_signs).at[indices].get(mode="clip").swapaxes(1, 2)
    world_jacobian = apply_fusion_barrier(  # three [block_size, V, B]
        (linear + angular.cross(offset)) * apply_fusion_barrier(dof_signs)
    )
    frame_columns = Vec3(*(frame[:, :, i, None] for i in range(3)))
    efc_J = apply_fusion_barrier(frame_columns.dot(Vec3(*(x[:, None] for x in world_jacobian))))

    # mj_makeImpedance and mj_referenceConstraint
    softness = jax.tree.map(gather_parameter, candidates.softness)
    impedance = softness.compute_impedance(geometry.dist)
    efc_vel = multiply_matrix_vector(efc_J, qvel)
    position_term = -softness.stiffness * impedance * geometry.dist
    damping = softness.damping + jnp.zeros_like(position_term)
    normal_mask = np.array([[1.0], [0.0], [0.0]])
    return ContactSlots(
        efc_J=efc_J,
        efc_aref=position_term[:, None] * normal_mask - damping[:, None] * efc_vel,
        efc_D=impedance / ((1 - impedance) * gather_parameter(candidates.invweight)),
        mu=friction / option.impratio**0.5,
        pos=pos,
        frame=frame,
        candidate=indices,
    )
