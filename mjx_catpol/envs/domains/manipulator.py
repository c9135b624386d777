"""A planar arm brings a ball to a target."""

import jax
import jax.numpy as jnp
import numpy as np

from mjx_catpol.envs.domains import load_spec
from mjx_catpol.envs.rewards import tolerance
from mjx_catpol.envs.starts import random_joints, without_contact
from mjx_catpol.envs.task import Motion, Physics, Task, View

TARGET_RADIUS = 0.01  # m
IN_HAND_PROBABILITY, IN_TARGET_PROBABILITY = 0.1, 0.1  # of the ball's initial position
# Indices into qpos and qvel. The ball has three: x, z and an angle.
THUMB_INDEX, FINGER_INDEX, BALL_INDEX = 4, 6, 8
# In the order of dm_control's observation.
ARM_INDICES = (0, 1, 2, 3, FINGER_INDEX, FINGER_INDEX + 1, THUMB_INDEX, THUMB_INDEX + 1)
TOUCH_SENSORS = ("palm_touch", "finger_touch", "thumb_touch", "fingertip_touch", "thumbtip_touch")
TARGET_POS, TARGET_QUAT = ("body_pos", "target_ball"), ("body_quat", "target_ball")
# Lower and upper bounds: x and z in m, an angle in rad, and for a free ball its x velocity in m/s.
TARGET_RANGE = np.array([[-0.4, 0.1, -np.pi], [0.4, 0.4, np.pi]])
FREE_BALL_RANGE = np.array([[-0.5, 0, 0, -5], [0.5, 0.7, 2 * np.pi, 5]])


def _sample_initial_state(physics: Physics, key: jax.Array) -> Motion:
    def sample_candidate(previous: Motion, key: jax.Array) -> Motion:
        arm_key, target_key, free_ball_key, choice_key = jax.random.split(key, 4)
        qpos = random_joints(physics, arm_key).qpos
        qpos = qpos.at[FINGER_INDEX].set(qpos[THUMB_INDEX])
        target = jax.random.uniform(target_key, (3,), float, *TARGET_RANGE)
        free_ball = jax.random.uniform(free_ball_key, (4,), float, *FREE_BALL_RANGE)

        grasp_id = physics.model.site("grasp").id
        pos, mat = (
            values[grasp_id] for values in physics.compute_poses(qpos, previous.edits)["site"]
        )
        grasped_ball = jnp.array([pos[0], pos[2], jnp.pi - jnp.arctan2(mat[2, 0], mat[0, 0])])
        choice = jax.random.uniform(choice_key)
        is_free = choice >= IN_HAND_PROBABILITY + IN_TARGET_PROBABILITY
        ball = jnp.where(
            is_free, free_ball[:3], jnp.where(choice < IN_HAND_PROBABILITY, grasped_ball, target)
        )
        # As in dm_control, a velocity sampled for a rejected candidate carries over.
        qvel = previous.qvel.at[BALL_INDEX].set(
            jnp.where(is_free, free_ball[3], previous.qvel[BALL_INDEX])
        )

        x, z, angle = target
        motion = previous.replace(qpos=qpos.at[BALL_INDEX:].set(ball), qvel=qvel)
        motion = physics.edit(motion, *TARGET_POS, [x, physics.model.body("target_ball").pos[1], z])
        return physics.edit(motion, *TARGET_QUAT, [jnp.cos(angle / 2), 0, jnp.sin(angle / 2), 0])

    return without_contact(physics, key, sample_candidate)


def _compute_observation(view: View) -> list[jax.Array]:
    def get_planar_pose(name: str) -> jax.Array:
        body_id = view.get_id("body", name)
        return jnp.concatenate([view.data.xpos[body_id, ::2], view.data.xquat[body_id, ::2]])

    joints = np.array(ARM_INDICES)
    angles = jnp.stack([jnp.sin(view.qpos[joints]), jnp.cos(view.qpos[joints])], 1)
    arm = [
        angles,
        view.qvel[joints],
        jnp.log1p(view.sensor(*TOUCH_SENSORS)),
        get_planar_pose("hand"),
    ]
    return [*arm, get_planar_pose("ball"), view.qvel[BALL_INDEX:], get_planar_pose("target_ball")]


def _compute_reward(view: View) -> jax.Array:
    distance = jnp.linalg.norm(view.site("ball").pos - view.site("target_ball").pos)
    return tolerance(distance, 0, TARGET_RADIUS, margin=2 * TARGET_RADIUS)


def _make_task() -> Task:
    model_spec = load_spec("manipulator")
    for body_name in ("peg", "target_peg", "slot", "cup"):
        model_spec.delete(model_spec.body(body_name))
    return Task(
        model=model_spec.compile(),
        reset=_sample_initial_state,
        observe=_compute_observation,
        reward=_compute_reward,
        substeps=10,
        edited=[TARGET_POS, TARGET_QUAT],
    )


TASKS = {"bring_ball": _make_task}
