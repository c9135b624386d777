"""The reference environment without dm_control, and each task's model against dm_control's."""

import sys

import numpy as np
import pytest

from mjx_catpol import TASKS, UserError
from mjx_catpol.commands import main
from mjx_catpol.envs.names import SUITE
from mjx_catpol.envs.registry import make_task
from mjx_catpol.eval.dm_control_env import DmControlEnv, import_suite, require_opengl
from mjx_catpol.system.dm_control import DM_CONTROL_INSTALL_COMMAND

MODEL_FIELD_PREFIXES = (
    *("body_", "jnt_", "dof_", "geom_", "site_", "cam_", "light_", "mat_"),
    *("tendon_", "actuator_", "eq_", "sensor_"),
)


@pytest.fixture
def hide_dm_control(monkeypatch):
    monkeypatch.setitem(sys.modules, "dm_control", None)


def assert_names_install_command(message):
    assert DM_CONTROL_INSTALL_COMMAND in message
    assert "OpenGL" not in message


@pytest.mark.parametrize("obs", ["state", "pixels"])
def test_env_names_the_install_command_without_dm_control(obs, hide_dm_control):
    with pytest.raises(UserError) as error:
        DmControlEnv("cartpole_swingup", 0, obs)
    assert_names_install_command(str(error.value))


def test_require_opengl_names_the_install_command_without_dm_control(hide_dm_control):
    with pytest.raises(UserError) as error:
        require_opengl()
    assert_names_install_command(str(error.value))


@pytest.mark.parametrize("flags", [["--obs", "state"], ["--pictures", "new"]])
def test_parity_command_names_the_install_command_without_dm_control(
    flags, hide_dm_control, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    assert main(["parity", *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert_names_install_command(line)
    assert not list(tmp_path.iterdir())


def test_eval_command_names_the_install_command_without_dm_control(
    hide_dm_control, request, capsys
):
    run_directory = request.config.rootpath / "tests/fixtures/run_format_2"
    assert main(["eval", str(run_directory), "--sim", "dm_control"]) == 2
    assert_names_install_command(capsys.readouterr().err)


def test_suite_is_the_benchmark_and_two_quadruped_tasks():
    quadruped_tasks = {("quadruped", "walk"), ("quadruped", "run")}
    assert set(SUITE.values()) == set(import_suite().BENCHMARKING) | quadruped_tasks


@pytest.mark.parametrize("name", TASKS)
def test_model_equals_dm_control(name):
    task, reference_env = make_task(name), DmControlEnv(name, 0, obs="state")
    reference_env.reset()
    assert task.control_timestep == pytest.approx(reference_env.env.control_timestep())
    assert task.episode_length == round(reference_env.env._step_limit)
    actual, expected = task.model, reference_env.physics.model.ptr
    for field, element_name in task.edited:
        row = getattr(actual, field.split("_")[0])(element_name).id
        getattr(expected, field)[row] = getattr(actual, field)[row]
    differing_fields = {
        field
        for field in dir(actual)
        if field.startswith(MODEL_FIELD_PREFIXES)
        and not np.allclose(getattr(actual, field), getattr(expected, field), rtol=1e-9, atol=1e-12)
    }
    # The port disables collisions for the finger's hubs, which no geom can reach.
    assert differing_fields == ({"geom_contype", "geom_conaffinity"} if "finger" in name else set())
    assert actual.opt == expected.opt
    assert actual.stat.extent == pytest.approx(expected.stat.extent)
