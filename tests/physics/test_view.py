"""What a task reads outside a step. `test_random_models.py` compares every field after one."""

import types

import jax
import mujoco
import numpy as np
import pytest

import mjx_catpol
from mjx_catpol.envs.task import Task
from mjx_catpol.errors import UserError
from tests.helpers.physics import make_model

FIELDS = ("time", "ctrl", "actuator_force", "qacc", "sensordata")
BODIES = """<geom type="cylinder" size=".25 1" pos="1.5 0 1"/>
    <body pos="0 0 1"><joint type="slide"/><geom size=".1"/><site name="a" zaxis="1 0 0"/></body>"""
SENSORS = '<sensor><rangefinder site="a"/><accelerometer site="a"/><clock/></sensor>'


def load_env(observe):
    model = make_model(BODIES, sections=SENSORS)
    task = Task(
        model, lambda physics, key: physics.at_rest(), observe, lambda view: 0.0, substeps=3
    )
    return mjx_catpol.load(task, obs="state", action_repeat=2)


def read_fields(data):
    return np.concatenate([np.ravel(getattr(data, name)) for name in FIELDS])


def test_data_matches_mujoco_after_reset_step_and_import():
    env = load_env(lambda view: [getattr(view.data, name) for name in FIELDS])
    model = env.task.model
    data, state = mujoco.MjData(model), env.reset(jax.random.key(0))
    mujoco.mj_forward(model, data)
    assert data.sensordata[0] == pytest.approx(1.25)
    np.testing.assert_allclose(state.obs["state"], read_fields(data), atol=1e-5)

    data.ctrl[:] = 0.5
    mujoco.mj_step(model, data, 6)
    mujoco.mj_step1(model, data)
    state = env.step(state, np.array([0.5]))
    np.testing.assert_allclose(state.obs["state"], read_fields(data), atol=1e-5)

    physics = types.SimpleNamespace(
        model=types.SimpleNamespace(ptr=model), data=types.SimpleNamespace(ptr=data, time=data.time)
    )
    imported_state = env.from_dm_control(physics)
    np.testing.assert_allclose(imported_state.obs["state"], read_fields(data), atol=1e-5)


@pytest.mark.parametrize("name", ["qfrc_constraint", "qacc_smooth", "contact", "xposs"])
def test_data_rejects_unsupported_field_by_name(name):
    env = load_env(lambda view: [getattr(view.data, name)])
    with pytest.raises(UserError, match=rf"view\.data\.{name} is not supported.*xpos"):
        env.reset(jax.random.key(0))


def test_model_keeps_the_collision_masks_and_flags():
    def observe(view):
        assert view.model.geom_contype.tolist() == [1, 1, 0, 1]
        assert view.model.opt.disableflags == 0
        return [view.qpos]

    assert load_env(observe).state_size == 2
