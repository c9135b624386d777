"""Newton's method on MuJoCo's convex constraint problem (`mj_solNewton`), run to convergence.

Finds `qacc` such that  M qacc = qfrc_smooth + Jᵀ efc_force(jar),  where jar = J qacc - aref. The
solution is unique, so any solver that converges agrees with MuJoCo's.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from mjx_catpol.numerics.arrays import apply_fusion_barrier
from mjx_catpol.numerics.linalg import multiply_matrix_vector, sum_per_env
from mjx_catpol.numerics.vectors import Vec3
from mjx_catpol.physics.collision.contacts import Contacts, ContactSlots, SlotBlock
from mjx_catpol.physics.cones import Cone, Hessian

_MAX_ITERATIONS = 50
_TOLERANCE = 30  # on the residual relative to the forces, in machine epsilons
# Rounding can stall the iteration above `_TOLERANCE`. Only a residual above this one is a failure.
_FAILURE_TOLERANCE = 1e-3
_MAX_LINE_SEARCH_ITERATIONS = 20
_LINE_SEARCH_TOLERANCE = 0.01  # on the slope relative to the initial slope


class ConstraintRows(struct.PyTreeNode):
    """Limits, equalities and friction loss: scalar constraints with a bounded force."""

    efc_J: jax.Array  # [R, V, B]
    efc_aref: jax.Array  # [R, B], the reference acceleration
    efc_D: jax.Array  # [R, B], the inverse regularizer
    min_force: jax.Array  # [R, B]
    max_force: jax.Array  # [R, B]
    multi_dof_rows: tuple[int, ...] = struct.field(pytree_node=False)

    def compute_force(self, jar: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns `efc_force` [R, B] and minus its derivative (`mj_constraintUpdate`)."""
        unbounded = -self.efc_D * jar
        is_quadratic = (self.min_force < unbounded) & (unbounded < self.max_force)
        efc_force = jnp.clip(unbounded, self.min_force, self.max_force)
        return efc_force, jnp.where(is_quadratic, self.efc_D, 0)


class Solution(NamedTuple):
    """The acceleration and the contact forces."""

    qacc: jax.Array  # [V, B]
    contact_force: jax.Array  # [S, 3, B], along each slot's frame
    is_unconverged: jax.Array  # [B], whether the iteration limit left the forces unbalanced


class _Point(NamedTuple):
    """`qacc` and the terms that are affine in it. A search direction has their linear parts."""

    qacc: jax.Array  # [V, B]
    Ma: jax.Array  # [V, B], M qacc
    row_jar: jax.Array  # [R, B]
    contact_jar: jax.Array  # [S, 3, B]


class _NewtonState(NamedTuple):
    point: _Point
    residual: jax.Array  # [V, B]
    is_active: jax.Array  # [B], false once converged
    is_unconverged: jax.Array  # [B], true above `_FAILURE_TOLERANCE`
    iteration: int


class _LineSearchState(NamedTuple):
    alpha: jax.Array  # [B], the step size
    lower_bound: jax.Array  # [B]
    upper_bound: jax.Array  # [B]
    is_active: jax.Array  # [B]
    iteration: int


@dataclasses.dataclass(frozen=True)
class ConstraintProblem:
    """The constraint problem of a tile.

    Attributes:
      mass_matrix: [V, V, B].
      qfrc_smooth: [V, B], all forces but those of constraints.
      rows: The constraints other than contacts.
      contacts: The contact constraints.
      cone: The friction cone of the contacts.
      solve_linear_system: Solves a positive definite system [V, V, B] for a vector [V, B].
    """

    mass_matrix: jax.Array
    qfrc_smooth: jax.Array
    rows: ConstraintRows
    contacts: Contacts
    cone: Cone
    solve_linear_system: Callable[[jax.Array, jax.Array], jax.Array]

    def solve_newton(self, qacc_warmstart: jax.Array) -> Solution:
        """Returns the solution, iterating from `qacc_warmstart` [V, B]."""
        row_aref, contact_aref = self.rows.efc_aref, self.contacts.slots.efc_aref
        if not len(row_aref) and not len(contact_aref):
            qacc = self.solve_linear_system(self.mass_matrix, self.qfrc_smooth)
            return Solution(qacc, jnp.zeros_like(contact_aref), jnp.zeros_like(qacc[0], bool))

        def take_newton_step(state: _NewtonState) -> _NewtonState:
            hessian = self._compute_hessian(state.point)
            direction = self._compute_products(self.solve_linear_system(hessian, state.residual))
            alpha = self._search_line(state, direction)
            point = jax.tree.map(lambda x, dx: x + alpha * dx, state.point, direction)
            # A converged environment is frozen, so that its result is independent of its batch.
            point = jax.tree.map(
                lambda new, old: jnp.where(state.is_active, new, old), point, state.point
            )
            return _NewtonState(point, *self._compute_residual(point), state.iteration + 1)

        point = self._compute_products(qacc_warmstart)
        point = point._replace(
            row_jar=point.row_jar - row_aref, contact_jar=point.contact_jar - contact_aref
        )
        state = jax.lax.while_loop(
            lambda state: state.is_active.any() & (state.iteration < _MAX_ITERATIONS),
            take_newton_step,
            _NewtonState(point, *self._compute_residual(point), iteration=0),
        )
        force, _ = self._evaluate_cone(state.point.contact_jar, self.contacts.slots)
        return Solution(state.point.qacc, jnp.stack([*force], 1), state.is_unconverged)

    def _evaluate_cone(self, jar: jax.Array, slots: ContactSlots) -> tuple[Vec3, Hessian]:
        return self.cone(_split_components(jar), slots.efc_D, slots.mu)

    def _compute_products(self, qacc: jax.Array) -> _Point:
        """Returns `qacc` and its products with the mass matrix and the Jacobians."""
        slots = self.contacts.slots

        def multiply_block(product: jax.Array, block: SlotBlock) -> jax.Array:
            block_product = multiply_matrix_vector(block.read_rows(slots.efc_J), qacc)
            return block.write_rows(product, block_product)

        contact_jar = self.contacts.sum_blocks(multiply_block, jnp.zeros_like(slots.efc_aref))
        return _Point(
            qacc=qacc,
            Ma=multiply_matrix_vector(self.mass_matrix, qacc),
            row_jar=multiply_matrix_vector(self.rows.efc_J, qacc),
            contact_jar=contact_jar,
        )

    def _compute_residual(self, point: _Point) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the net force [V, B], and whether it exceeds each of the two tolerances [B]."""

        def add_block(qfrc_constraint: jax.Array, block: SlotBlock) -> jax.Array:
            slots = block.read_rows(self.contacts.slots)
            force, _ = self._evaluate_cone(block.read_rows(point.contact_jar), slots)
            force = apply_fusion_barrier(force)
            return qfrc_constraint + sum(_split_components(slots.efc_J).dot(_add_dof_axis(force)))

        efc_force, _ = self.rows.compute_force(point.row_jar)
        qfrc_rows = sum(self.rows.efc_J * efc_force[:, None], jnp.zeros_like(self.qfrc_smooth))
        qfrc_constraint = self.contacts.sum_blocks(add_block, qfrc_rows)
        residual = self.qfrc_smooth + qfrc_constraint - point.Ma
        inertia = jnp.stack([self.mass_matrix[i, i] for i in range(len(self.mass_matrix))])
        squared_forces = self.qfrc_smooth**2 + qfrc_constraint**2 + point.Ma**2
        squared_scale = sum_per_env(squared_forces / inertia)
        squared_error = sum_per_env(residual**2 / inertia)
        tolerance = _TOLERANCE * float(jnp.finfo(residual.dtype).eps)
        # NaN compares as false, so a diverged environment does not prolong the loop.
        return (
            residual,
            squared_error > tolerance**2 * squared_scale,
            squared_error > _FAILURE_TOLERANCE**2 * squared_scale,
        )

    def _compute_hessian(self, point: _Point) -> jax.Array:
        """Returns M + Jᵀ D J [V, V, B], where D is the Hessian of the constraints' cost."""

        def add_block(hessian: jax.Array, block: SlotBlock) -> jax.Array:
            slots = block.read_rows(self.contacts.slots)
            jacobian = _split_components(slots.efc_J)
            _, cone_hessian = self._evaluate_cone(block.read_rows(point.contact_jar), slots)
            cone_hessian = apply_fusion_barrier(cone_hessian)
            weighted = [jacobian.dot(_add_dof_axis(row)) for row in cone_hessian]
            for left, right in zip(
                apply_fusion_barrier(weighted), apply_fusion_barrier(jacobian), strict=True
            ):
                hessian += sum(a[:, None] * b for a, b in zip(left, right, strict=True))
            return hessian

        efc_J, hessian = self.rows.efc_J, self.mass_matrix
        _, active_D = self.rows.compute_force(point.row_jar)
        weighted = efc_J * active_D[:, None]
        for row in self.rows.multi_dof_rows:
            hessian += weighted[row, :, None] * efc_J[row]
        single_dof_rows = [row for row in range(len(efc_J)) if row not in self.rows.multi_dof_rows]
        if single_dof_rows:
            diagonal = sum(weighted[row] * efc_J[row] for row in single_dof_rows)
            hessian += np.eye(len(hessian))[..., None] * apply_fusion_barrier(diagonal)
        return self.contacts.sum_blocks(add_block, hessian)

    def _search_line(self, newton: _NewtonState, direction: _Point) -> jax.Array:
        """Returns the step size [B], by Newton's method on the slope, safeguarded by bisection."""
        point = newton.point
        initial_descent = sum_per_env(newton.residual * direction.qacc)
        smooth_slope = sum_per_env((point.Ma - self.qfrc_smooth) * direction.qacc)
        smooth_curvature = sum_per_env(direction.Ma * direction.qacc)

        def compute_derivatives(alpha: jax.Array) -> tuple[jax.Array, jax.Array]:
            def add_block(
                derivatives: tuple[jax.Array, jax.Array], block: SlotBlock
            ) -> tuple[jax.Array, jax.Array]:
                slope, curvature = derivatives
                jar_rate = block.read_rows(direction.contact_jar)
                jar = block.read_rows(point.contact_jar) + alpha * jar_rate
                force, hessian = self._evaluate_cone(jar, block.read_rows(self.contacts.slots))
                rate = _split_components(jar_rate)
                curvatures = rate.dot(Vec3(*(row.dot(rate) for row in hessian)))
                return slope - sum_per_env(force.dot(rate)), curvature + sum_per_env(curvatures)

            efc_force, active_D = self.rows.compute_force(point.row_jar + alpha * direction.row_jar)
            slope = smooth_slope + alpha * smooth_curvature
            slope -= sum_per_env(efc_force * direction.row_jar)
            curvature = smooth_curvature + sum_per_env(active_D * direction.row_jar**2)
            return self.contacts.sum_blocks(add_block, (slope, curvature))

        def refine_step_size(state: _LineSearchState) -> _LineSearchState:
            alpha = state.alpha
            slope, curvature = compute_derivatives(alpha)
            lower = jnp.where(slope < 0, alpha, state.lower_bound)
            upper = jnp.where(slope < 0, state.upper_bound, alpha)
            newton_alpha = alpha - slope / curvature
            is_bracketed = (lower < newton_alpha) & (newton_alpha < upper)
            next_alpha = jnp.where(is_bracketed, newton_alpha, (lower + upper) / 2)
            exceeds_tolerance = jnp.abs(slope) > _LINE_SEARCH_TOLERANCE * initial_descent
            is_active = state.is_active & (exceeds_tolerance & (newton_alpha != alpha))
            return _LineSearchState(
                alpha=jnp.where(is_active, next_alpha, alpha),
                lower_bound=lower,
                upper_bound=upper,
                is_active=is_active,
                iteration=state.iteration + 1,
            )

        ones = jnp.ones_like(initial_descent)
        return jax.lax.while_loop(
            lambda state: state.is_active.any() & (state.iteration < _MAX_LINE_SEARCH_ITERATIONS),
            refine_step_size,
            _LineSearchState(
                alpha=ones,
                lower_bound=0 * ones,
                upper_bound=jnp.inf * ones,
                is_active=newton.is_active,
                iteration=0,
            ),
        ).alpha


def _split_components(array: jax.Array) -> Vec3:
    """Returns [S, 3, ...] as three [S, ...]."""
    return Vec3(array[:, 0], array[:, 1], array[:, 2])


def _add_dof_axis(vector: Vec3) -> Vec3:
    """Returns three [S, B] as three [S, 1, B]."""
    return Vec3(*(component[:, None] for component in vector))
