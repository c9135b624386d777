"""A run rejects a task file other than the one that it was trained on."""

import pytest

from mjx_catpol import Config, commands
from mjx_catpol.agent.settings import Spaces
from mjx_catpol.storage import run_directory
from mjx_catpol.train import task_identity
from tests.helpers.runs import read_files
from tests.helpers.task_files import replace_text, write_task_file


def write_run(task_path, has_fingerprint=True):
    """Writes the `config.json` of a run in the task's default directory, and returns that."""
    config = Config(env=task_path, preset="debug")
    config.run_directory.mkdir(parents=True)
    fingerprint = task_identity.compute_task_fingerprint(config.env) if has_fingerprint else {}
    run_directory.write_config(config, Spaces({}, 1), fingerprint, has_checkpoint=False)
    return config.run_directory


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("has_fingerprint", [True, False])
def test_commands_reject_other_task_with_same_filename(has_fingerprint, tmp_path, capsys):
    first_path, second_path = write_task_file(tmp_path / "a"), write_task_file(tmp_path / "b")
    replace_text(second_path, "1.0 *", "0.0 *")
    directory = write_run(first_path, has_fingerprint)
    expected_files = read_files(directory)
    for command in (["train"], ["eval", str(directory)]):
        assert commands.main([*command, "--env", "b/task.py"]) == 2
        stderr = capsys.readouterr().err
        assert f"{first_path}, and --env {second_path} differs in: the task file's code" in stderr
    assert read_files(directory) == expected_files


def test_train_rejects_edited_model(tmp_path, capsys):
    write_run(write_task_file(tmp_path))
    replace_text(tmp_path / "model.xml", 'damping="1"', 'damping="2"')
    assert commands.main(["train", "--env", "task.py"]) == 2
    assert "it has changed in: model.dof_*." in capsys.readouterr().err


@pytest.mark.parametrize("has_fingerprint", [True, False])
def test_check_task_unchanged_accepts_moved_task(has_fingerprint, tmp_path):
    directory = write_run(write_task_file(tmp_path / "a"), has_fingerprint)
    task = str((tmp_path / "a").rename(tmp_path / "b") / "task.py")
    task_identity.check_task_unchanged(
        directory, task, task_identity.compute_task_fingerprint(task)
    )
