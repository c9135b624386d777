"""MuJoCo's Euler and fourth-order Runge-Kutta integrators."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from mjx_catpol.backend.libraries import mjx
from mjx_catpol.numerics.linalg import solve_cholesky
from mjx_catpol.physics.polynomials import compute_damping_derivative
from mjx_catpol.physics.smooth import SmoothDynamics
from mjx_catpol.physics.state import Loads, Motion

_DISABLE = mujoco.mjtDisableBit


def integrate_euler(
    dynamics: SmoothDynamics,
    motion: Motion,
    qacc: jax.Array,
    mass_matrix: jax.Array,
    act_dot: jax.Array,
    actuator_length: jax.Array,
) -> Motion:
    """Returns one environment after a semi-implicit step with implicit damping (`mj_Euler`)."""
    model = dynamics.model
    mjx_model, data = dynamics.convert_to_mjx(motion)
    data = data.replace(qacc=qacc, act_dot=act_dot, actuator_length=actuator_length)
    has_damping = (model.dof_damping > 0).any() or model.dof_dampingpoly.any()
    is_explicit = model.opt.disableflags & (_DISABLE.mjDSBL_EULERDAMP | _DISABLE.mjDSBL_DAMPER)
    if has_damping and not is_explicit:
        damping = model.opt.timestep * compute_damping_derivative(model, motion.qvel)
        # With its zeros constant and the leaves of the tree first, the factor has no fill-in.
        damped = (mass_matrix * dynamics.mass_sparsity + np.eye(model.nv) * damping)[::-1, ::-1]
        data = data.replace(qacc=qacc - solve_cholesky(damped, (damping * qacc)[::-1])[::-1])
    data = mjx.euler(mjx_model, data)
    return motion.replace(qpos=data.qpos, qvel=data.qvel, act=data.act, qacc=qacc)


def integrate_rk4(
    compute_loads: Callable[[Motion], Loads],
    start: Motion,
    timestep: float,
) -> tuple[Motion, Loads]:
    """Returns the state after one step of `mj_RungeKutta`, and the step's loads.

    Args:
      compute_loads: Returns the results of a state's forward pass.
      start: The state of a model with only hinge and slide joints, and no activations.
      timestep: In seconds.
    """

    def extrapolate_state(fraction: jax.Array | float, qvel: jax.Array, qacc: jax.Array) -> Motion:
        duration = fraction * timestep
        qpos = start.qpos + duration * qvel
        return start.replace(qpos=qpos, qvel=start.qvel + duration * qacc, qacc=qacc)

    def evaluate_stage(
        motion: Motion, next_fraction: jax.Array
    ) -> tuple[Motion, tuple[jax.Array, Loads]]:
        loads = compute_loads(motion)
        return extrapolate_state(next_fraction, motion.qvel, loads.forces.qacc), (
            motion.qvel,
            loads,
        )

    _, stages = jax.lax.scan(evaluate_stage, start, jnp.array([0.5, 0.5, 1.0, 0.0]))
    qvels, loads = stages
    qvel, qacc = ((k[0] + 2 * (k[1] + k[2]) + k[3]) / 6 for k in (qvels, loads.forces.qacc))
    return extrapolate_state(1.0, qvel, qacc), Loads(
        forces=jax.tree.map(lambda x: x[-1], loads.forces)._replace(qacc=qacc),
        sensor_inputs=jax.tree.map(lambda x: x[0], loads.sensor_inputs),
    )
