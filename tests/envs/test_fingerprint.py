"""Fingerprints of task files: what changes them, and what does not."""

import sys

import pytest

from mjx_catpol.envs.fingerprint import compute_fingerprint, find_differences
from tests.helpers.task_files import TASK_SOURCE, replace_text, write_task_file


@pytest.mark.parametrize(
    ("filename", "old", "new", "expected_names"),
    [
        ("task.py", "1.0 *", "0.0 *", ["the task file's code"]),
        ("task.py", "=100", "=200", ["the task file's code", "Task.episode_length"]),
        ("goal.json", "0.5", "0.5001", ["variable GOAL"]),
        ("model.xml", 'damping="1"', 'damping="1.001"', ["model.dof_*"]),
        ("model.xml", 'timestep="0.01"', 'timestep="0.02"', ["model.opt"]),
        ("model.xml", 'name="x"', 'name="x" ref="1"', ["model.actuator_*", "model.qpos0"]),
        ("model.xml", '"-1 1"', '"-2 2"', ["model.actuator_*"]),
        ("model.xml", "<option", "<visual><map znear='1'/></visual><option", ["model.vis"]),
    ],
)
def test_fingerprint_names_edited_component(filename, old, new, expected_names, tmp_path):
    path = str(write_task_file(tmp_path))
    original = compute_fingerprint(path)
    replace_text(tmp_path / filename, old, new)
    assert find_differences(original, compute_fingerprint(path)) == expected_names


def test_fingerprint_ignores_directory_comments_and_line_endings(tmp_path):
    original_path, moved_path = write_task_file(tmp_path / "a"), write_task_file(tmp_path / "b")
    source = '"""A docstring."""  # A comment.' + TASK_SOURCE.replace('"', "'")
    moved_path.write_text(source, encoding="utf-8-sig", newline="\r\n")
    replace_text(tmp_path / "b/model.xml", "<option", "<!-- A comment. --><option")
    assert compute_fingerprint(str(moved_path)) == compute_fingerprint(str(original_path))


def test_fingerprint_of_source_is_stable(tmp_path):
    """Saved runs hold this digest, on every Python version."""
    fingerprint = compute_fingerprint(str(write_task_file(tmp_path)))
    assert fingerprint["the task file's code"] == "e65e341017b940a3"


def test_fingerprint_includes_local_modules_only(tmp_path, monkeypatch):
    path = write_task_file(tmp_path)
    replace_text(path, "import mujoco", "import mujoco\nfrom fingerprinted_package import rewards")
    package = tmp_path / "fingerprinted_package"
    package.mkdir()
    (package / "rewards.py").write_text("from .scales import SCALE")
    (package / "scales.py").write_text("SCALE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        original = compute_fingerprint(str(path))
        replace_text(package / "scales.py", "1", "2")
        differences = find_differences(original, compute_fingerprint(str(path)))
    finally:
        for name in [name for name in sys.modules if name.startswith(package.name)]:
            del sys.modules[name]
    assert differences == ["module fingerprinted_package.scales"]
    assert sum(name.startswith("module ") for name in original) == 2


def test_find_differences_ignores_model_of_another_mujoco_version():
    saved = {"mujoco": "1.0", "model.opt": "a", "variable GOAL": "a"}
    assert find_differences(saved, dict.fromkeys(saved, "b")) == ["variable GOAL"]
