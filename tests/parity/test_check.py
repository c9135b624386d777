"""The parity check and its command: they pass for a correct port and fail for an incorrect one."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from imageio.v3 import imread

from mjx_catpol.commands import main
from mjx_catpol.envs.registry import make_task
from mjx_catpol.eval import dm_control_env
from mjx_catpol.parity import port as port_module
from mjx_catpol.parity.check import check_parity
from mjx_catpol.parity.limits import get_limits
from mjx_catpol.parity.port import load_port
from mjx_catpol.parity.rollouts import compare_rollouts
from tests.helpers.parity import get_failures


@pytest.fixture(scope="module")
def cartpole_port():
    return load_port("cartpole_balance")


def scale_pole_mass(task):
    task.model.body("pole_1").mass *= 1.001
    return task


def scale_reward(task):
    return dataclasses.replace(task, reward=lambda view: 0.9999 * task.reward(view))


def remove_rare_reward(task):
    def compute_reward(view):
        return jnp.where(jnp.abs(view.qpos[0]) < 0.002, 0, task.reward(view))

    return dataclasses.replace(task, reward=compute_reward)


def fix_reset_key(task):
    return dataclasses.replace(
        task, reset=lambda physics, _: task.reset(physics, jax.random.key(0))
    )


@pytest.mark.parametrize(
    ("inject_fault", "expected_failures"),
    [
        (scale_pole_mass, {"observation", "reward"}),
        (scale_reward, {"reward"}),
        (remove_rare_reward, {"outliers"}),
        (fix_reset_key, {"starts"}),
    ],
)
def test_check_parity_detects_injected_fault(inject_fault, expected_failures, cartpole_port):
    task = inject_fault(make_task("cartpole_balance"))
    port = load_port("cartpole_balance", task, previous=cartpole_port)
    assert set(get_failures(check_parity(port, quick=True, pixels=False))) == expected_failures


@pytest.mark.parametrize(
    ("name", "is_shared"), [("cartpole_swingup", True), ("pendulum_swingup", False)]
)
def test_load_port_shares_programs_only_for_an_equal_model(name, is_shared, cartpole_port):
    port = load_port(name, previous=cartpole_port)
    assert (port.env.physics is cartpole_port.env.physics) == is_shared
    assert (port.render_scenes is cartpole_port.render_scenes) == is_shared


@pytest.mark.parametrize(
    ("name", "expected_limit"),
    [("cartpole_swingup", 1000), pytest.param("hopper_hop", 280, marks=pytest.mark.slow)],
)
def test_float64_rollouts_reach_the_horizon_limit(name, expected_limit):
    horizon, own_horizon = compare_rollouts(name, make_task(name), 3, np.random.default_rng(0))
    assert horizon.passed and own_horizon.passed
    assert horizon.value >= max(own_horizon.value, expected_limit)
    assert horizon.limit == min(own_horizon.value, expected_limit)
    assert own_horizon.limit == expected_limit / 2


def test_float64_rollouts_detect_a_mass_error():
    task = make_task("pendulum_swingup")
    task.model.body("pole").mass *= 1.05
    metrics = compare_rollouts("pendulum_swingup", task, 3, np.random.default_rng(0))
    assert set(get_failures(metrics)) == {"horizon"}


def test_command_exits_with_1_for_a_missing_shadow(opengl, monkeypatch, capsys):
    task = make_task("finger_spin")
    task.model.light_castshadow[:] = False
    monkeypatch.setattr(port_module, "make_task", lambda _: task)
    assert main(["parity", "--env", "finger_spin", "--quick", "--obs", "pixels"]) == 1
    assert "MISS" in capsys.readouterr().out


@pytest.mark.optimized
def test_command_writes_json_and_images(opengl, tmp_path, capsys):
    flags = ["--env", "Cartpole-Swingup", "--quick", "--json", "--pictures", str(tmp_path / "new")]
    assert main(["parity", *flags]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["passed"]
    assert report["versions"]["mujoco"] == mujoco.__version__
    frames = report["tasks"]["cartpole_swingup"]["frames"]
    limits = get_limits("cartpole_swingup", quick=True, seed=0)
    assert frames["value"] > frames["limit"] == limits.frames > 45
    expected, actual, difference = np.split(imread(tmp_path / "new/cartpole_swingup.png"), 3)
    assert difference.mean() < 5 < actual.std() == pytest.approx(expected.std(), rel=0.05)


def test_command_names_the_packages_without_opengl(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(dm_control_env, "_probe_opengl", lambda: False)
    assert main(["parity", "--pictures", str(tmp_path / "new")]) == 2
    assert "libegl1 libopengl0 libgl1-mesa-dri" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
