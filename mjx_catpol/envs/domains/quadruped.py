"""A quadruped rights itself and moves forward."""

from functools import partial

import jax
import jax.numpy as jnp

from mjx_catpol.envs.domains import load_spec
from mjx_catpol.envs.rewards import tolerance
from mjx_catpol.envs.starts import random_orientation, without_contact
from mjx_catpol.envs.task import Motion, Physics, Task, View

EPISODE_SECONDS = 20
WALK_SPEED, RUN_SPEED = 0.5, 5  # m/s
HEIGHT_INCREMENT = 0.01  # m
TOES = ("front_left", "front_right", "back_right", "back_left")


def _sample_initial_state(physics: Physics, key: jax.Array) -> Motion:
    """Samples an orientation, then raises the torso from the floor until there is no contact."""
    orientation = random_orientation(key)

    def raise_torso(previous: Motion, _: jax.Array) -> Motion:
        is_first = previous.qpos[3] == 1  # Only `qpos0` has the identity quaternion.
        height = jnp.where(is_first, 0, previous.qpos[2] + HEIGHT_INCREMENT)
        return previous.replace(qpos=previous.qpos.at[2].set(height).at[3:7].set(orientation))

    return without_contact(physics, key, raise_torso)


def _compute_observation(view: View) -> list[jax.Array]:
    toe_wrenches = view.sensor(
        *(f"{kind}_toe_{toe}" for kind in ("force", "torque") for toe in TOES)
    )
    joints = [view.qpos[7:], view.qvel[6:], view.act]
    torso = [view.sensor("velocimeter"), view.body("torso").mat[2, 2]]
    return [*joints, *torso, view.sensor("imu_accel", "imu_gyro"), jnp.arcsinh(toe_wrenches)]


def _compute_reward(target_speed: float, view: View) -> jax.Array:
    upright = tolerance(
        view.body("torso").mat[2, 2], 1, jnp.inf, margin=2, falloff="linear", at_margin=0
    )
    velocity = view.sensor("velocimeter")[0]
    moving = tolerance(
        velocity, target_speed, jnp.inf, margin=target_speed, falloff="linear", at_margin=0.5
    )
    return upright * moving


def _make_task(target_speed: float) -> Task:
    model_spec = load_spec("quadruped")
    # The half-width of the floor is the distance that an episode covers at `target_speed`.
    model_spec.geom("floor").size[:2] = EPISODE_SECONDS * target_speed
    walls = [model_spec.geom(f"wall_{side}") for side in ("px", "py", "nx", "ny")]
    rangefinders = [sensor for sensor in model_spec.sensors if sensor.name.startswith("rf_")]
    other_elements = [
        model_spec.body("ball"),
        model_spec.site("target"),
        model_spec.geom("terrain"),
    ]
    for element in (*rangefinders, *walls, *other_elements):
        model_spec.delete(element)
    return Task(
        model=model_spec.compile(),
        reset=_sample_initial_state,
        observe=_compute_observation,
        reward=partial(_compute_reward, target_speed),
        substeps=4,
        camera=2,
    )


TASKS = {
    "walk": partial(_make_task, target_speed=WALK_SPEED),
    "run": partial(_make_task, target_speed=RUN_SPEED),
}
