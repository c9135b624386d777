"""A finger spins a body on a hinge, or turns it to a target."""

from functools import partial

import jax
import jax.numpy as jnp
import mujoco

from mjx_catpol.envs.domains import load_spec
from mjx_catpol.envs.starts import random_joints_without_contact
from mjx_catpol.envs.task import Motion, Physics, Task, View

SUBSTEPS = 2
SPIN_SPEED = 15.0  # rad/s
SPIN_DAMPING = 0.03
TARGET = ("site_pos", "target")


def _make_model() -> mujoco.MjModel:
    model = load_spec("finger").compile()
    # No geom can reach the two hubs: the fingertip stays at least 9 mm from the spinner's.
    for hub in ("proximal_decoration", "spinner_decoration"):
        model.geom(hub).contype = model.geom(hub).conaffinity = 0
    return model


def _get_hinge_offset(view: View, site_name: str) -> jax.Array:
    """Returns the x and z of a site relative to the spinner's hinge."""
    return (view.site(site_name).pos - view.body("spinner").pos)[::2]


def _compute_spin_observation(view: View) -> list[jax.Array]:
    touch = jnp.log1p(view.sensor("touchtop", "touchbottom"))
    return [view.qpos[:2], _get_hinge_offset(view, "tip"), view.qvel, touch]


def _compute_spin_reward(view: View) -> jax.Array:
    return view.qvel[2] <= -SPIN_SPEED


def _make_spin_task() -> Task:
    model = _make_model()
    model.site("target").rgba[3] = model.site("tip").rgba[3] = 0
    model.joint("hinge").damping = SPIN_DAMPING
    return Task(
        model=model,
        reset=random_joints_without_contact,
        observe=_compute_spin_observation,
        reward=_compute_spin_reward,
        substeps=SUBSTEPS,
    )


def _sample_turn_state(physics: Physics, key: jax.Array) -> Motion:
    joints_key, target_key = jax.random.split(key)
    angle = jax.random.uniform(target_key, minval=-jnp.pi, maxval=jnp.pi)
    radius = physics.model.geom("cap1").size.sum()
    offset = radius * jnp.array([jnp.sin(angle), 0, jnp.cos(angle)])
    motion = random_joints_without_contact(physics, joints_key)
    return physics.edit(motion, *TARGET, offset + physics.model.body("spinner").pos)


def _compute_target_distance(view: View) -> jax.Array:
    """Returns the signed distance from the tip to the target's surface, negative inside."""
    offset = _get_hinge_offset(view, "target") - _get_hinge_offset(view, "tip")
    return jnp.linalg.norm(offset) - view.size("site", "target")[0]


def _compute_turn_observation(view: View) -> list[jax.Array]:
    return [
        *_compute_spin_observation(view),
        _get_hinge_offset(view, "target"),
        _compute_target_distance(view),
    ]


def _compute_turn_reward(view: View) -> jax.Array:
    return _compute_target_distance(view) <= 0


def _make_turn_task(target_radius: float) -> Task:
    model = _make_model()
    model.site("target").size[0] = target_radius
    return Task(
        model=model,
        reset=_sample_turn_state,
        observe=_compute_turn_observation,
        reward=_compute_turn_reward,
        substeps=SUBSTEPS,
        edited=[TARGET],
    )


TASKS = {
    "spin": _make_spin_task,
    "turn_easy": partial(_make_turn_task, target_radius=0.07),
    "turn_hard": partial(_make_turn_task, target_radius=0.03),
}
