"""A chain of links swims to a target."""

from functools import partial

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from mjx_catpol.envs.domains import load_spec
from mjx_catpol.envs.rewards import tolerance
from mjx_catpol.envs.starts import random_joints
from mjx_catpol.envs.task import Motion, Physics, Task, View

LINK_LENGTH = 0.1  # m
NEAR_TARGET_PROBABILITY = 0.2
NEAR_HALF_WIDTH, FAR_HALF_WIDTH = 0.3, 2.0  # m, of the square in which the target is sampled
TARGET, LIGHT = ("geom_pos", "target"), ("light_pos", "target_light")


def _make_model(link_count: int) -> mujoco.MjModel:
    """Adds the segments to dm_control's MJCF, which has only the head, as dm_control does."""
    model_spec = load_spec("swimmer")
    body = model_spec.body("head")
    for i in range(link_count - 1):
        body = body.add_body(name=f"segment_{i}", pos=[0, LINK_LENGTH, 0])
        for kind in ("visual", "inertial"):
            body.add_geom(model_spec.find_default(kind), name=f"{kind}_{i}")
        site = body.add_site(model_spec.find_default("swimmer"), name=f"site_{i}")
        joint = body.add_joint(model_spec.find_default("swimmer"), name=f"joint_{i}")
        joint.range = [-360 / link_count, 360 / link_count]
        model_spec.add_actuator(
            name=f"motor_{i}", target=joint.name, trntype=mujoco.mjtTrn.mjTRN_JOINT
        )
        for kind in ("velocimeter", "gyro"):
            model_spec.add_sensor(
                name=f"{kind}_{i}",
                type=getattr(mujoco.mjtSensor, f"mjSENS_{kind.upper()}"),
                objtype=mujoco.mjtObj.mjOBJ_SITE,
                objname=site.name,
            )
    for camera in ("tracking1", "tracking2"):
        model_spec.camera(camera).pos *= link_count / 6
    return model_spec.compile()


def _sample_initial_state(physics: Physics, key: jax.Array) -> Motion:
    joints_key, near_key, position_key = jax.random.split(key, 3)
    half_width = jnp.where(
        jax.random.bernoulli(near_key, NEAR_TARGET_PROBABILITY), NEAR_HALF_WIDTH, FAR_HALF_WIDTH
    )
    x, y = half_width * jax.random.uniform(position_key, (2,), minval=-1)
    motion = random_joints(physics, joints_key)
    motion = physics.edit(motion, *TARGET, [x, y, physics.model.geom("target").pos[2]])
    return physics.edit(motion, *LIGHT, [x, y, physics.model.light("target_light").pos[2]])


def _get_target_offset(view: View) -> jax.Array:
    """Returns the x and y from the nose to the target, in the head's frame."""
    return ((view.geom("target").pos - view.geom("nose").pos) @ view.body("head").mat)[:2]


def _compute_observation(link_count: int, view: View) -> list[jax.Array]:
    segment_sensors = (
        f"{kind}_{i}" for i in range(link_count - 1) for kind in ("velocimeter", "gyro")
    )
    velocities = view.sensor("head_vel", "head_gyro", *segment_sensors).reshape(link_count, 6)
    return [view.qpos[3:], _get_target_offset(view), velocities[:, np.array([0, 1, 5])]]


def _compute_reward(view: View) -> jax.Array:
    radius = view.size("geom", "target")[0]
    distance = jnp.linalg.norm(_get_target_offset(view))
    return tolerance(distance, 0, radius, margin=5 * radius, falloff="long_tail")


def _make_task(link_count: int) -> Task:
    return Task(
        model=_make_model(link_count),
        reset=_sample_initial_state,
        observe=partial(_compute_observation, link_count),
        reward=_compute_reward,
        substeps=15,
        edited=[TARGET, LIGHT],
    )


TASKS = {
    "swimmer6": partial(_make_task, link_count=6),
    "swimmer15": partial(_make_task, link_count=15),
}
