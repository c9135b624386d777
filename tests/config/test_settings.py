"""Settings from flags, files and keywords, and the errors for invalid ones."""

import json
import subprocess
import sys

import hypothesis
import jax
import pytest
from hypothesis import strategies as st

from mjx_catpol import Config, UserError, commands
from mjx_catpol.commands.flags import parse_count
from mjx_catpol.commands.train import parse_arguments
from mjx_catpol.config.presets import PRESETS
from mjx_catpol.config.settings import FIELDS
from tests.helpers.runs import FIXTURE_DIRECTORY, FORMAT_1_RUN, PROJECT_ROOT, read_files

DETERMINISTIC_EXAMPLES = hypothesis.settings(
    max_examples=60, derandomize=True, deadline=None, database=None
)


def parse_config(command_line):
    return Config(**parse_arguments(command_line.split()).settings)


@DETERMINISTIC_EXAMPLES
@hypothesis.given(st.integers(1, 10**20))
def test_integer_notations_are_equivalent(value):
    notations = (f"{value}", f"{value:_}", f"{value:,}", f" {value}.0 ", f"{value}0e-1")
    assert {parse_count(text) for text in notations} == {value}
    assert {parse_count(f"{value}{suffix}") for suffix in ("e6", "M", "000k")} == {value * 10**6}


@DETERMINISTIC_EXAMPLES
@hypothesis.given(
    st.sampled_from(sorted(FIELDS.keys() - {"profile"})),
    st.text("0123456789.,_e-+kMnaif /", max_size=8),
)
def test_parse_error_is_one_line_that_names_flag(name, text):
    try:
        parse_arguments([f"--{name}={text}"])
    except UserError as error:
        assert name in str(error) or "unknown task" in str(error)
        assert "\n" not in str(error) and len(str(error)) < 200


def test_config_normalizes_equivalent_inputs(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    command_lines = (
        f"--env ball_in_cup_catch --steps 1000000 --batch_envs 2000 --logdir {tmp_path}/a",
        "--env cup_catch --steps 1e6 --batch_envs 2_000 --logdir ~/a/",
        "--env=BallInCupCatch --steps=1M --batch-envs 2e3 --logdir=~/./a",
    )
    expected = Config(env="dmc_cup_catch", steps=1e6, batch_envs=2000, logdir=tmp_path / "a")
    assert [parse_config(line) for line in command_lines] == [expected] * 3


def test_flags_override_preset():
    config = parse_config("--preset gpu --batch_size 7 --env walker-walk --policy gumbel --seed 3")
    assert (config.batch_size, config.deter_size) == (7, PRESETS["gpu"]["deter_size"])
    assert config.run_directory.parts == ("logdir", "walker_walk", "gumbel", "3")


def test_auto_preset_matches_device():
    assert parse_config("").preset == parse_config("--preset auto").preset == "cpu"


@pytest.mark.parametrize("preset", PRESETS)
def test_preset_settings_are_valid(preset):
    Config(preset=preset, **PRESETS[preset]).validate_combinations()


def test_flags_override_config_file():
    config_path = FORMAT_1_RUN / "config.json"
    saved_settings = json.loads(config_path.read_text())
    config = parse_config(f"--config {config_path} --seed 5")
    assert config.seed == 5 and config.logdir is None
    for name in FIELDS.keys() & saved_settings.keys() - {"seed"}:
        assert getattr(config, name) == saved_settings[name], name


@pytest.mark.parametrize("preset", ["paper", "gpu", "auto"])
def test_preset_flag_overrides_saved_config(preset):
    path = FIXTURE_DIRECTORY / "run_format_2" / "config.json"
    config = parse_config(f"--config {path} --preset {preset} --batch_size 7")
    assert config == Config(preset=preset, obs="state", batch_size=7)


def test_preset_flag_keeps_overrides_of_partial_config_file(tmp_path):
    path = tmp_path / "partial.json"
    path.write_text('{"preset": "debug", "model_lr": 0.5}')
    assert parse_config(f"--config {path} --preset paper") == Config(preset="paper", model_lr=0.5)


def test_env_flag_overrides_task_file_of_config_file(tmp_path):
    path = tmp_path / "partial.json"
    path.write_text('{"env": "missing/task.py"}')
    assert parse_config(f"--config {path} --env walker_walk").env == "walker_walk"


def test_config_file_may_be_partial(tmp_path):
    config_path = tmp_path / "partial.json"
    config_path.write_text('{"preset": "debug", "steps": 1e5}')
    assert parse_config(f"--config {config_path}") == Config(preset="debug", steps=100_000)


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("train --env cartpole_swingp", "nearest: cartpole_swingup"),
        ("train --batch_envs 0", "--batch_envs must be at least 1"),
        ("train --steps -5", "--steps must be at least 1"),
        ("train --steps 1.5", "--steps"),
        ("train --minutes 0", "--minutes must be above 0"),
        ("train --model_lr nan", "--model_lr must be a finite number"),
        ("train --discount 1.5", "--discount must be at most 1"),
        ("train --policy beta", "--policy"),
        ("train --batch_env 4", "did you mean --batch_envs"),
        ("train walker_walk", "unknown argument walker_walk"),
        ("train --seed", "--seed"),
        ("train --logdir gs://bucket/run", "local or mounted"),
        ("train --config missing.json", "missing.json"),
        ("train --preset paper --image_size 32", "--vision patch"),
        ("train --preset cpu --image_size 30", "multiple of 8"),
        ("train --processes 2", "must be set together"),
        ("train --coordinator 127.0.0.1 --processes 2 --process_id 0", "HOST:PORT"),
        ("train --coordinator 127.0.0.1:1 --processes 2 --process_id 2", "--process_id"),
        ("train --coordinator 127.0.0.1:99999 --processes 2 --process_id 0", "HOST:PORT"),
        ("train --devices 999", "--devices 999"),
        ("train --obs state --replay_steps 1e14", "--replay_steps"),
        ("train --obs state --batch_envs 1e8", "--batch_envs"),
        ("train --obs state --batch_size 1e9", "--batch_size"),
        ("train --obs state --deter_size 1e6", "--deter_size"),
        ("eval missing", "no run at missing"),
        ("eval .", "not a run"),
        (f"eval {FORMAT_1_RUN} --episodes 0", "--episodes"),
        (f"eval {FORMAT_1_RUN} --video clip.avi", ".mp4 or .gif"),
        (f"eval {FORMAT_1_RUN} --env walker_walk", "not of --env walker_walk"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_nothing(
    command_line, expected_message, tmp_path, monkeypatch, capsys
):
    jax.devices()  # Initializes JAX, so that `--devices` cannot change the device count.
    monkeypatch.chdir(tmp_path)
    assert commands.main(command_line.split()) == 2
    stderr = capsys.readouterr().err
    assert expected_message in stderr and stderr.count("\n") == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("filename", "contents"), [("notes.txt", "unrelated"), ("config.json", '{"seed": 1}')]
)
def test_train_does_not_overwrite_unrelated_directory(filename, contents, tmp_path, capsys):
    (tmp_path / filename).write_text(contents)
    expected_files = read_files(tmp_path)
    for logdir in (tmp_path, tmp_path / filename, tmp_path / filename / "child"):
        assert commands.main(["train", "--logdir", str(logdir)]) == 2
        assert str(tmp_path) in capsys.readouterr().err
    assert read_files(tmp_path) == expected_files


def test_config_rejects_invalid_keywords():
    with pytest.raises(UserError, match="did you mean batch_envs"):
        Config(batch_env=4)
    with pytest.raises(UserError, match="--seed must be a finite number"):
        Config(seed="1")


def test_help_and_invalid_flags_do_not_import_jax():
    script = (
        "import contextlib, sys; from mjx_catpol.commands import main\n"
        "main(['train', '--steps', '0']); main(['eval', 'missing'])\n"
        "with contextlib.suppress(SystemExit): main(['train', '--help'])\n"
        "sys.exit('jax' in sys.modules)"
    )
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=PROJECT_ROOT, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert all(f"--{name}" in process.stdout for name in FIELDS)
    assert "schedule options" in process.stdout and "one control step" in process.stdout
