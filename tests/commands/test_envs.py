"""Tests `mjx-catpol envs`, and the commands on a task file."""

import json
import shutil

import numpy as np
import pytest
from imageio.v3 import imread

from mjx_catpol import TASKS
from mjx_catpol.commands import main
from tests.helpers.runs import PROJECT_ROOT, read_metrics
from tests.helpers.task_files import replace_text

TASK_FILE = str(PROJECT_ROOT / "envs/push_puck.py")
# After 2,000 steps at the debug preset. A deliberate change to training must record them again.
RECORDED_TASK_FILE_SCORES = [82.81, 455.94]


def test_envs_lists_every_task_with_its_sizes(capsys):
    assert main(["envs", "--json"]) == 0
    sizes = json.loads(capsys.readouterr().out)
    assert tuple(sizes) == TASKS
    assert (sizes["walker_walk"]["action_size"], sizes["walker_walk"]["state_size"]) == (6, 24)


def test_envs_previews_task_file_without_overwriting(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command = ["envs", TASK_FILE, "--steps", "20", "--image_size", "48"]
    assert main(command) == 0
    frames = imread("push_puck.gif")
    assert np.abs(frames[0].astype(int) - frames[-1]).max() > 50
    assert main(command) == 2
    assert "exists" in capsys.readouterr().err


def test_task_file_trains_resumes_and_reproduces_recorded_scores(tmp_path, capsys):
    run = tmp_path / "run"
    command = ["train", "--env", TASK_FILE, "--preset=debug", "--obs=state", f"--logdir={run}"]
    assert main([*command, "--steps", "1000"]) == 0
    assert main([*command, "--steps", "2000"]) == 0
    capsys.readouterr()
    assert main(["eval", str(run), "--env", TASK_FILE, "--episodes", "2", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["step"] >= 2000
    assert result["mean"] == pytest.approx(read_metrics(run)[-1]["eval/score"], rel=1e-5)
    assert result["scores"] == pytest.approx(RECORDED_TASK_FILE_SCORES, rel=0.01)

    edited_path = shutil.copytree(PROJECT_ROOT / "envs", tmp_path / "envs") / "push_puck.py"
    replace_text(edited_path.with_suffix(".xml"), 'gear="2"', 'gear="3"')
    assert main(["train", "--env", str(edited_path), f"--logdir={run}"]) == 2
    assert "model.actuator_*" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "expected_text"),
    [
        (["envs", "walker_wlak"], "walker_walk"),
        (["envs", "walker_walk", "--out", "a.txt"], "--out"),
        (["envs", "walker_walk", "--steps", "0"], "--steps"),
        (["envs", "walker_walk", "--camera", "nose"], "nose"),
        (["envs", "walker_walk", "--image_size", "100000"], "--image_size must be at most"),
        (["envs", "walker_walk", "--image_size", "4096", "--steps", "1e6"], "GB is available"),
        (["parity", "--env", "walker_walk,nothing"], "nothing"),
        (["parity", "--env", TASK_FILE], "not a task of dm_control"),
        (["parity", "--seed", "-1"], "--seed"),
        (["trian"], "train"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_nothing(
    command, expected_text, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    assert main(command) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert expected_text in line
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_suite_task_trains_from_pixels(task, tmp_path):
    flags = ["--env", task, "--preset", "debug", "--steps", "1000", "--logdir", str(tmp_path)]
    assert main(["train", *flags]) == 0
    final_metrics = read_metrics(tmp_path)[-1]
    assert final_metrics["updates"] > 4
    assert np.isfinite(final_metrics["eval/score"])
