"""The physics step: smooth dynamics, contacts, the constraint solver and the integrator."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from mjx_catpol.backend import Backend, detect_backend
from mjx_catpol.compiler import compile_cpu_program, compile_kernel, fold_zeros, vmap_last
from mjx_catpol.errors import UserError
from mjx_catpol.numerics.batching import make_unbatched_fn, map_in_blocks
from mjx_catpol.numerics.linalg import solve_cholesky
from mjx_catpol.physics.collision.candidates import make_candidates
from mjx_catpol.physics.collision.contacts import MAX_CONTACTS, is_compacted, make_contacts
from mjx_catpol.physics.collision.pairs import find_geom_pairs
from mjx_catpol.physics.collision.sweep import fold_active_contacts
from mjx_catpol.physics.cones import get_cone
from mjx_catpol.physics.edits import EditLayout, RowValue
from mjx_catpol.physics.integrators import integrate_euler, integrate_rk4
from mjx_catpol.physics.smooth import Poses, SmoothDynamics, SmoothTerms
from mjx_catpol.physics.solver import ConstraintProblem
from mjx_catpol.physics.state import ContactForces, Forces, Loads, Motion, SensorInputs, StepContext
from mjx_catpol.physics.support import check_model
from mjx_catpol.physics.view import View

__all__ = ["Motion", "Physics", "read_loads"]

_SIMD_WIDTH = 16  # float32 lanes of the widest CPU registers


class Physics:
    """A MuJoCo model on the device.

    Methods take one environment and are batched with `vmap`, unless they say that they take tiles.

    Attributes:
      model: MuJoCo's model, which is not modified.
      edits: The layout of `Motion.edits`.
    """

    def __init__(
        self,
        model: mujoco.MjModel,
        edited: Sequence[tuple[str, str]] = (),
        backend: Backend | None = None,
    ) -> None:
        """Prepares `model` for simulation.

        Args:
          model: The compiled model.
          edited: The (field, object name) pairs that may differ between episodes.
          backend: The implementation choices. The default is that of JAX's default device.

        Raises:
          UserError: The model or an entry of `edited` is not supported.
        """
        self.model = model
        self.edits = EditLayout(model, edited)
        geom_pairs = find_geom_pairs(model, self.edits.rows)
        check_model(model, geom_pairs)
        self._dynamics = SmoothDynamics(model, self.edits)
        self._candidates = make_candidates(model, geom_pairs)
        for field, row in self.edits.rows:
            if field == "geom_size" and row in self._candidates.geoms:
                name = model.geom(row).name
                raise UserError(f"geom {name!r} can collide, so its size cannot be edited")
        self._backend = backend or detect_backend()
        self._is_compacted = is_compacted(self._candidates, self._backend.contact_block_size)
        self._has_force_sensors = int(mujoco.mjtStage.mjSTAGE_ACC) in model.sensor_needstage

        uses_kernels = self._backend.physics_implementation == "kernel"
        self._kernel_target = self._backend.kernel_target if uses_kernels else None

        def vectorize_stage[T](function: Callable[..., T]) -> Callable[..., T]:
            return self._vectorize_function(fold_zeros()(function))

        # These take tiles.
        self._compute_poses = vectorize_stage(self._dynamics.compute_poses)
        self._compute_smooth_terms = vectorize_stage(self._dynamics.compute_terms)
        self._integrate_euler = vectorize_stage(functools.partial(integrate_euler, self._dynamics))
        self._solve_linear_system = vectorize_stage(solve_cholesky)
        self._forward = jax.jit(fold_zeros()(self._compute_forward_dynamics))

    def at_rest(self) -> Motion:
        """Returns the model's default state: `qpos0`, zero velocity and no edits."""
        return self._dynamics.make_default_motion()

    def edit(self, motion: Motion, field: str, name: str, value: RowValue) -> Motion:
        """Returns `motion` with the model's `field` of the object `name` set to `value`.

        Raises:
          UserError: `(field, name)` is not in `edited`.
        """
        return motion.replace(edits=self.edits.set_row(motion.edits, field, name, value))

    def step(self, motion: Motion, ctrl: jax.Array, count: int) -> Motion:
        """Returns the state after `count` calls of `mj_step` with the controls `ctrl` [nu]."""
        chex.assert_shape(ctrl, (self.model.nu,))
        step = self.map_tiles(lambda motion, ctrl: self.step_tile(motion, ctrl, count)[0])
        return step(motion, ctrl)

    def has_contact(self, motion: Motion) -> jax.Array:
        """Returns whether any two geoms that can collide overlap."""
        if not len(self._candidates):
            return jnp.array(False)

        @fold_zeros()
        def detect_overlap(qpos: jax.Array, edits: jax.Array) -> jax.Array:
            candidates, poses = self._candidates, self._compute_poses(qpos, edits)["geom"]
            if self._is_thread(qpos):
                true = jnp.ones(1, bool)
                return fold_active_contacts(candidates, *poses, lambda *_: true, initial=~true)
            return (candidates.compute_geometry(*poses).dist < 0).any(0)

        return self.map_tiles(detect_overlap)(motion.qpos, motion.edits)

    def compute_poses(self, qpos: jax.Array, edits: jax.Array) -> Poses:
        """Returns world poses: quaternions for "body", and matrices for "geom" and "site"."""
        chex.assert_shape([qpos, edits], [(self.model.nq,), (self.edits.size,)])
        return self.map_tiles(self._compute_poses)(qpos, edits)

    def make_view(self, motion: Motion, context: StepContext) -> View:
        """Returns the view that a task reads."""
        loads = context.loads
        if loads and isinstance(loads.sensor_inputs, SensorInputs) and not self._is_compacted:
            # As constants, they let a sensor skip the contacts of other bodies.
            geoms, inputs = jnp.asarray(self._candidates.geoms), loads.sensor_inputs
            inputs = inputs._replace(contacts=inputs.contacts._replace(geoms=geoms))
            context = context._replace(loads=loads._replace(sensor_inputs=inputs))
        return View(self._dynamics, motion, context)

    def compile_view_function[T](self, read_view: Callable[[View], T]) -> Callable[..., T]:
        """Returns `read_view` as a function of tiles of the arguments of `make_view`."""
        return self._vectorize_function(lambda *args: read_view(self.make_view(*args)))

    def inspect_view_function[T](self, read_view: Callable[[View], T]) -> tuple[T, bool]:
        """Returns the shapes and dtypes of the results of `read_view`, and if it reads loads."""
        views = []

        def read_default_view(loads: Loads) -> T:
            ctrl = jnp.zeros(self.model.nu)
            context = StepContext(action=ctrl, ctrl=ctrl, time=jnp.zeros(()), loads=loads)
            views.append(self.make_view(self.at_rest(), context))
            return read_view(views[0])

        with jax.default_matmul_precision("highest"):  # As in a step, which then reuses traces.
            results = jax.eval_shape(read_default_view, read_loads(mujoco.MjData(self.model)))
        return results, views[0].has_read_loads

    def map_tiles[T](self, tile_fn: Callable[..., T]) -> Callable[..., T]:
        """Returns `tile_fn` as a function of one environment, which forms tiles under `vmap`."""

        def apply_to_block(args: Any) -> T:
            results = tile_fn(*jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), args))
            return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), results)

        def apply_to_batch(*args: Any) -> T:
            tile_size = self._backend.physics_tile_size
            # A GPU would otherwise round the operands of matrix products to TF32.
            with jax.default_matmul_precision("highest"):
                return map_in_blocks(apply_to_block, args, tile_size, _SIMD_WIDTH)

        def apply_to_one(*args: Any) -> T:
            with jax.default_matmul_precision("highest"):
                results = tile_fn(*jax.tree.map(lambda x: x[..., None], args))
            return jax.tree.map(lambda x: x[..., 0], results)

        if self._kernel_target is None:
            return make_unbatched_fn(apply_to_batch)
        return compile_kernel(
            apply_to_one,
            name="physics",
            target=self._kernel_target,
            fallback=apply_to_batch,
            prefers_mosaic=self._backend.uses_mosaic and not self._is_compacted,
        )

    def fuse_calls[T](self, function: Callable[..., T], name: str) -> Callable[..., T]:
        """Returns a function of one environment that calls the physics, as one kernel if it can."""
        if self._kernel_target is None:
            return function
        return compile_kernel(function, name=name, target=self._kernel_target)

    def step_tile(
        self, motion: Motion, ctrl: jax.Array, count: int, with_loads: bool = False
    ) -> tuple[Motion, Loads | None]:
        """Returns a tile after `count` steps with the controls `ctrl` [nu, B], and its loads.

        The loads are those of the last step, or None unless `with_loads` is true. An environment
        becomes NaN if it has over `MAX_CONTACTS` contacts, or if its solver does not converge.
        """
        is_rk4 = self.model.opt.integrator == mujoco.mjtIntegrator.mjINT_RK4

        @jax.jit
        @fold_zeros()
        def take_step(motion: Motion, ctrl: jax.Array) -> tuple[Motion, Loads | None]:
            motion, loads = (self._step_rk4 if is_rk4 else self._step_euler)(motion, ctrl)
            return motion, loads if with_loads else None

        def advance_carry(_: int, carry: tuple[Motion, Loads | None]) -> Any:
            motion, _loads = carry
            return take_step(motion, ctrl)

        _, abstract_loads = jax.eval_shape(take_step, motion, ctrl)
        loads = jax.tree.map(jnp.zeros_like, abstract_loads)
        return jax.lax.fori_loop(0, count, advance_carry, (motion, loads))

    def compute_unactuated_loads(self, motion: Motion) -> Loads:
        """Returns a tile's loads with the actuators disabled, as dm_control has after a reset."""
        ctrl = jnp.zeros((self.model.nu, motion.qpos.shape[-1]))
        _, loads = self._forward(motion, ctrl, jnp.zeros(()))
        return loads

    def _vectorize_function[T](self, function: Callable[..., T]) -> Callable[..., T]:
        """Returns a function of one environment as a function of tiles, traced once per shape."""
        if self._backend.physics_implementation == "tape":
            return compile_cpu_program(function)

        def apply_to_tile(*args: Any) -> T:
            if not self._is_thread(jax.tree.leaves(args)[0]):
                return vmap_last(function)(*args)
            results = function(*jax.tree.map(lambda x: x[..., 0], args))
            return jax.tree.map(lambda x: jnp.asarray(x)[..., None], results)

        return jax.jit(apply_to_tile)

    def _is_thread(self, tile_array: jax.Array) -> bool:
        """Returns whether a tile is that of a kernel's thread, for which branches are cheap."""
        return self._kernel_target is not None and tile_array.shape[-1] == 1

    def _step_euler(self, motion: Motion, ctrl: jax.Array) -> tuple[Motion, Loads]:
        smooth, loads = self._forward(motion, ctrl, jnp.ones(()))
        next_motion = self._integrate_euler(
            motion, loads.forces.qacc, smooth.mass_matrix, smooth.act_dot, smooth.actuator_length
        )
        return next_motion, loads

    def _step_rk4(self, motion: Motion, ctrl: jax.Array) -> tuple[Motion, Loads]:
        def compute_loads(motion: Motion) -> Loads:
            _, loads = self._forward(motion, ctrl, jnp.ones(()))
            return loads

        return integrate_rk4(compute_loads, motion, self.model.opt.timestep)

    def _compute_forward_dynamics(
        self, motion: Motion, ctrl: jax.Array, actuation_scale: jax.Array
    ) -> tuple[SmoothTerms, Loads]:
        """Returns a tile's smooth terms and loads (`mj_forward`)."""
        actuation_scale = jnp.full_like(motion.qpos[0], actuation_scale)
        smooth = self._compute_smooth_terms(motion, ctrl, actuation_scale)
        contacts = make_contacts(
            self._candidates,
            self.model.opt,
            block_size=self._backend.contact_block_size,
            is_thread=self._is_thread(ctrl),
            geom_xpos=smooth.geom_xpos,
            geom_xmat=smooth.geom_xmat,
            cdof=smooth.cdof,
            cdof_origin=smooth.cdof_origin,
            qvel=motion.qvel,
        )
        solution = ConstraintProblem(
            mass_matrix=smooth.mass_matrix,
            qfrc_smooth=smooth.qfrc_smooth,
            rows=smooth.rows,
            contacts=contacts,
            cone=get_cone(self.model.opt),
            solve_linear_system=self._solve_linear_system,
        ).solve_newton(qacc_warmstart=motion.qacc)
        has_failed = (contacts.count > MAX_CONTACTS) | solution.is_unconverged
        forces = Forces(
            qacc=jnp.where(has_failed, jnp.nan, solution.qacc),
            act_dot=smooth.act_dot,
            actuator_force=smooth.actuator_force,
            qfrc_actuator=smooth.qfrc_actuator,
            qfrc_smooth=smooth.qfrc_smooth,
        )
        if not self._has_force_sensors:
            return smooth, Loads(forces, sensor_inputs=None)
        slots, geoms = contacts.slots, None
        if self._is_compacted:
            sides = [jnp.asarray(side)[slots.candidate] for side in self._candidates.geoms.T]
            geoms = jnp.stack(sides, 1)
        contact_forces = ContactForces(solution.contact_force, slots.pos, slots.frame, geoms)
        return smooth, Loads(forces, SensorInputs(motion.qpos, motion.qvel, forces, contact_forces))


def read_loads(data: mujoco.MjData) -> Loads:
    """Copies the loads of MuJoCo's `data` into NumPy arrays."""
    forces = Forces(*(getattr(data, field) for field in Forces._fields))
    return jax.tree.map(np.array, Loads(forces, sensor_inputs=data.sensordata))
