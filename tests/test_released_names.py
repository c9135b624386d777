"""Tests that the released names exist. Renaming one breaks users' code; add no alias for it."""

import dataclasses
import importlib
import inspect
import pkgutil
import re
import runpy
import sys
import tomllib
import typing

import jax
import pytest

import mjx_catpol
from mjx_catpol import commands
from tests.helpers.runs import PROJECT_ROOT

# Lists of names are whitespace-separated strings.
SETTINGS = """
    env preset obs batch_envs steps minutes seed action_repeat image_size camera devices policy
    mode_variables mode_classes temperature actor_units action_head explore_noise logdir
    log_every eval_every eval_episodes checkpoint_minutes wandb profile train_every batch_size
    batch_length replay_steps prefill_steps prefill_hold pretrain_updates vision channels blobs
    deter_size stoch_size hidden_units head_units layer scaling pixel_scale reward_weight
    prior_weight posterior_weight free_nats horizon imagine_stride discount return_lambda
    critic_layers value_scale entropy_bonus actor_delay model_optimizer model_lr actor_lr
    critic_lr settle_updates grad_clip average_updates precision
"""
SETTING_CHOICES = {
    "preset": "auto paper gpu cpu debug",
    "obs": "pixels state both",
    "policy": "ste gumbel gaussian",
    "action_head": "tanh clip",
    "vision": "conv patch",
    "layer": "elu rms_silu",
    "scaling": "fixed running",
    "model_optimizer": "adam muon",
    "precision": "auto float32 bfloat16",
}
TASKS = """
    acrobot_swingup acrobot_swingup_sparse ball_in_cup_catch cartpole_balance
    cartpole_balance_sparse cartpole_swingup cartpole_swingup_sparse cheetah_run finger_spin
    finger_turn_easy finger_turn_hard fish_upright fish_swim hopper_stand hopper_hop
    humanoid_stand humanoid_walk humanoid_run manipulator_bring_ball pendulum_swingup
    point_mass_easy quadruped_walk quadruped_run reacher_easy reacher_hard swimmer_swimmer6
    swimmer_swimmer15 walker_stand walker_walk walker_run
"""
EXPORTS = {
    "mjx_catpol": "load Config fit evaluate load_policy UserError TASKS CategoricalPolicy",
    "mjx_catpol.agent.policy": "GaussianPolicy",
    "mjx_catpol.envs.brax_training": "wrap",
    "mjx_catpol.envs.episodes": "begin tick",
    "mjx_catpol.envs.rewards": "tolerance small_control",
    "mjx_catpol.envs.starts": (
        "random_joints random_orientation without_contact random_joints_without_contact"
    ),
    "mjx_catpol.envs.task": "Task Motion Physics View",
    "mjx_catpol.render": "Renderer",
}
LEADING_PARAMETERS = {
    "mjx_catpol:load": "task obs action_repeat image_size camera",
    "mjx_catpol:evaluate": "run episodes",
    "mjx_catpol:CategoricalPolicy": "action_size units head",
    "mjx_catpol.agent.policy:GaussianPolicy": "action_size units head",
    "mjx_catpol.envs.episodes:begin": "env key count",
    "mjx_catpol.envs.episodes:tick": "env episodes actions",
    "mjx_catpol.envs.task:Task": "model reset observe reward substeps edited camera episode_length",
    "mjx_catpol.render:Renderer": "model camera height width edited",
    "mjx_catpol.render:Renderer.__call__": "self xpos xquat",
}
FLAGS = {
    "train": f"{SETTINGS} config distributed coordinator processes process_id",
    "eval": "episodes sim seed video pictures env json",
    "parity": "env obs quick pictures json",
    "plot": "out x env scores",
    "envs": "out",
    "benchmark": "env work batch_envs peers devices preset plot",
    "reproduce": "figure env seeds first_seed preset dry_run",
}
LAUNCHERS = {
    "train": "train/main.py",
    "eval": "eval/main.py",
    "parity": "eval/parity.py",
    "plot": "eval/plot.py",
    "envs": "envs/main.py",
    "benchmark": "scripts/benchmark.py",
    "reproduce": "scripts/reproduce.py",
}


def assert_has_attributes(instance, names):
    assert set(names.split()) <= set(dir(instance))


def assert_has_fields(dataclass_type, names):
    assert set(names.split()) <= {field.name for field in dataclasses.fields(dataclass_type)}


def get_return_type(function):
    return typing.get_type_hints(function)["return"]


def read_help(script, monkeypatch, capsys):
    """Returns what `python SCRIPT --help` prints, without starting a process."""
    monkeypatch.setattr(sys, "argv", [script, "--help"])
    monkeypatch.setattr(sys, "path", list(sys.path))  # Launchers modify it.
    with pytest.raises(SystemExit) as exit_info:
        runpy.run_path(str(PROJECT_ROOT / script), run_name="__main__")
    assert not exit_info.value.code
    return capsys.readouterr().out


@pytest.mark.parametrize("module_name", EXPORTS)
def test_module_exports_released_names(module_name):
    module = importlib.import_module(module_name)
    for name in EXPORTS[module_name].split():
        assert hasattr(module, name)
        assert name in getattr(module, "__all__", [name])


@pytest.mark.parametrize("qualified_name", LEADING_PARAMETERS)
def test_callable_has_released_parameters(qualified_name):
    expected = LEADING_PARAMETERS[qualified_name].split()
    actual = list(inspect.signature(pkgutil.resolve_name(qualified_name)).parameters)
    assert actual[: len(expected)] == expected


def test_config_has_released_settings_and_choices():
    defaults = mjx_catpol.Config(preset="debug")
    settings = {name: getattr(defaults, name) for name in SETTINGS.split()}
    assert mjx_catpol.Config(**settings) == defaults
    for name, choices in SETTING_CHOICES.items():
        for choice in choices.split():
            mjx_catpol.Config(**{name: choice})  # Raises for an unknown choice.


def test_results_have_released_fields():
    assert_has_fields(get_return_type(mjx_catpol.fit), "folder")
    assert_has_fields(get_return_type(mjx_catpol.evaluate), "mean scores")


def test_loaded_policy_has_released_interface():
    policy_type = get_return_type(mjx_catpol.load_policy)
    assert list(inspect.signature(policy_type.act).parameters) == ["self", "obs", "memory", "key"]
    _, memory_type = typing.get_args(get_return_type(policy_type.act))
    assert_has_fields(memory_type, "mode")


@pytest.mark.parametrize("class_name", ["CategoricalPolicy", "GaussianPolicy"])
def test_policy_result_has_released_fields(class_name):
    policy = pkgutil.resolve_name(f"mjx_catpol.agent.policy:{class_name}")(action_size=2)
    state = jax.ShapeDtypeStruct((3,), "float32")
    params = jax.eval_shape(lambda state: policy.init(jax.random.key(0), state), state)
    decision = jax.eval_shape(policy.apply, params, state)
    assert_has_attributes(decision, "action mode_entropy action_entropy saturation")


def test_environment_and_task_have_released_interface():
    from mjx_catpol.envs import episodes
    from mjx_catpol.envs.task import Physics

    suite_task, traced_views = mjx_catpol.load("pendulum_swingup", obs="state").task, []

    def check_view(view):
        assert_has_attributes(view, "qpos qvel act action body geom site size sensor model data")
        assert_has_attributes(view.body("pole"), "pos mat")
        traced_views.append(view)
        return suite_task.observe(view)

    env = mjx_catpol.load(dataclasses.replace(suite_task, observe=check_view), obs="state")
    state = jax.eval_shape(lambda: env.reset(jax.random.key(0)))
    assert traced_views
    assert_has_attributes(env, "reset step action_size agent_steps from_dm_control record observe")
    assert_has_attributes(Physics, "at_rest edit")
    assert "state" in state.obs
    assert state.done.shape == state.info["truncation"].shape == ()
    _, row_type = typing.get_args(get_return_type(episodes.tick))
    assert_has_fields(row_type, "record action reward first score scored")


def test_released_tasks_are_registered_with_gymnasium():
    import gymnasium

    import mjx_catpol.envs.gym

    assert set(TASKS.split()) <= set(mjx_catpol.TASKS)
    assert {f"mjx_catpol/{task}-v0" for task in TASKS.split()} <= set(gymnasium.registry)


@pytest.mark.parametrize("command", LAUNCHERS)
def test_launcher_help_lists_released_flags(command, monkeypatch, capsys):
    help_text = read_help(LAUNCHERS[command], monkeypatch, capsys)
    assert f"mjx-catpol {command}" in help_text
    assert set(FLAGS[command].split()) <= set(re.findall(r"^\W{0,3}--(\w+)", help_text, re.M))


def test_gpu_check_help_lists_released_stages(monkeypatch, capsys):
    help_text = read_help("scripts/gpu_check.py", monkeypatch, capsys)
    assert "parity, environments, learner, profile, train" in help_text
    assert "--rehearse" in help_text


def test_distribution_has_released_entry_point_and_extras():
    project = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text())["project"]
    assert pkgutil.resolve_name(project["scripts"]["mjx-catpol"]) is commands.main
    assert {"cuda", "wandb", "gymnasium", "peers", "dev"} <= set(project["optional-dependencies"])


def test_source_declares_released_trace_scopes_and_metric_keys():
    source = "".join(path.read_text() for path in (PROJECT_ROOT / "mjx_catpol").rglob("*.py"))
    for scope in ("physics", "drawing", "acting", "replay", "world_model", "imagination"):
        assert f'named_scope("{scope}")' in source
    metric_keys = """
        episode/score episode/count eval/score eval/score_std mode/entropy mode/usage action/std
        faults/physics faults/gradient faults/eval
    """
    assert set(metric_keys.split()) <= set(re.findall(r'"(\w+/\w+)"', source))
