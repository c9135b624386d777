"""Builds small models, compares the physics with `mj_step`, and lowers its kernel without CUDA."""

import contextlib
import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from mjx_catpol.backend import make_accelerator_backend
from mjx_catpol.compiler.kernel import cuda, verification
from mjx_catpol.physics.engine import Motion, Physics
from mjx_catpol.render.raycast import verification as render_verification

MAX_PENETRATION = 0.02  # meters
CUDA_BACKEND = make_accelerator_backend((7, 5))
# Runs the source of a GPU's kernels on the CPU.
HOST_KERNEL_BACKEND = dataclasses.replace(CUDA_BACKEND, kernel_target="host")
# The same, with the loop over geom pairs for all but the smallest models.
HOST_SWEEP_BACKEND = dataclasses.replace(HOST_KERNEL_BACKEND, contact_block_size=2)


def make_model(bodies="", option="", sections=""):
    """Returns a model with a plane, and the one actuated joint that `Physics` requires."""
    return mujoco.MjModel.from_xml_string(f"""
    <mujoco><option {option}/>
      <worldbody>
        <geom type="plane" size="1 1 1"/>
        <body name="actuated" pos="9 9 9"><joint name="actuated" damping="1"/>
          <geom size=".1" contype="0" conaffinity="0"/></body>
        {bodies}
      </worldbody>
      <actuator><motor joint="actuated" ctrlrange="-1 1"/></actuator>{sections}
    </mujoco>""")


def make_free_bodies(*geoms):
    """Returns the MJCF of a free body for each string of geom attributes."""
    return "".join(f"<body><freejoint/><geom {geom}/></body>" for geom in geoms)


def compute_step_errors(
    model, randomize_qpos, *, state_count=64, backend=None, is_accepted=lambda data: data.ncon
):
    """Returns the largest error in `qvel` after one float64 step, for each of some random states.

    Args:
      model: MuJoCo's model.
      randomize_qpos: Sets `data.qpos`, given a NumPy generator and `data`.
      state_count: The number of states.
      backend: That of `Physics`.
      is_accepted: Selects states, given `data` after `mj_forward`. By default they have a contact.
    """
    rng, data, states, expected_qvel = np.random.default_rng(0), mujoco.MjData(model), [], []
    while len(states) < state_count:
        mujoco.mj_resetData(model, data)
        randomize_qpos(rng, data)
        data.qvel[:] = rng.normal(0, 0.5, model.nv)
        mujoco.mj_normalizeQuat(model, data.qpos)
        mujoco.mj_forward(model, data)
        if is_accepted(data) and np.all(data.contact.dist > -MAX_PENETRATION):
            states.append((data.qpos.copy(), data.qvel.copy(), data.act.copy()))
            mujoco.mj_step(model, data)
            expected_qvel.append(data.qvel.copy())
    qpos, qvel, act = map(np.array, zip(*states, strict=True))
    edits = np.zeros((state_count, 0))
    motion = Motion(qpos=qpos, qvel=qvel, act=act, qacc=np.zeros_like(qvel), edits=edits)
    with jax.enable_x64():
        physics = Physics(model, backend=backend)
        step = jax.jit(jax.vmap(lambda motion: physics.step(motion, jnp.zeros(model.nu), 1)))
        return np.abs(np.asarray(step(motion).qvel) - expected_qvel).max(1)


def randomize_walker_qpos(rng, data):
    """Samples a pose of the walker that is often in contact, or beyond a joint limit."""
    data.qpos[:] = rng.uniform(-1, 0.5, len(data.qpos))


@contextlib.contextmanager
def stub_nvrtc():
    """Lets programs with kernels be traced and lowered, but not run, without NVRTC."""
    with (
        mock.patch.object(cuda, "compile_to_ptx", return_value="// no PTX"),
        mock.patch.object(verification, "get_devices_to_verify", return_value=[]),
        mock.patch.object(render_verification, "get_devices_to_verify", return_value=[]),
    ):
        yield
