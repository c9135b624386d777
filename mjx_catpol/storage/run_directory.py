"""Validates and locks a run directory, and reads and writes its `config.json`.

Only JSON and arrays are read from a run directory, so opening one executes no code from it.
"""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock

from mjx_catpol.agent.settings import Spaces
from mjx_catpol.config.settings import FIELDS, Config
from mjx_catpol.errors import RunError, UserError
from mjx_catpol.storage import metrics_file
from mjx_catpol.storage.migrations import FORMAT, FORMAT_KEY, migrate_config
from mjx_catpol.system.console import print_warning
from mjx_catpol.system.files import sync_to_disk
from mjx_catpol.system.paths import find_existing_ancestor

CONFIG_FILENAME = "config.json"
FINGERPRINT_KEY = "task_fingerprint"
_HAS_CHECKPOINT_KEY = "has_checkpoint"
_LOCK_FILENAME = ".lock"
_TEMPORARY_CONFIG_FILENAME = f"{CONFIG_FILENAME}.partial"
# Keys of `config.json` that are not settings.
_METADATA_KEYS = (FORMAT_KEY, FINGERPRINT_KEY, _HAS_CHECKPOINT_KEY, "versions", "spaces")
_UNSAVED_SETTINGS = ("logdir", "devices")
_VERSIONED_PACKAGES = ("mjx-catpol", "jax", "flax", "mujoco", "mujoco-mjx")


def is_run_directory(directory: Path) -> bool:
    """Returns whether `directory` has a `config.json`."""
    return (directory / CONFIG_FILENAME).is_file()


def check_logdir(logdir: str | Path | None) -> None:
    """Raises `UserError` unless `logdir` is None, or is writable and is a run, empty or new."""
    if logdir is None:
        return
    directory = Path(logdir)
    try:
        ancestor = find_existing_ancestor(directory)
        if not ancestor.is_dir():
            raise UserError(f"--logdir {directory}: {ancestor} is a file, not a directory")
        if not os.access(ancestor, os.W_OK):
            raise UserError(f"--logdir {directory}: no permission to write to {ancestor}")
        if is_run_directory(directory):
            read_config(directory)
        elif directory.exists() and not _is_empty(directory):
            raise UserError(f"{directory} is not empty and is not a run; use another --logdir")
    except OSError as error:
        raise UserError(f"--logdir {directory}: {error.strerror}") from None


def acquire_lock(directory: Path) -> filelock.BaseFileLock:
    """Creates `directory` and locks it. The operating system releases the lock on process exit.

    Raises:
      UserError: If another process holds the lock.
    """
    lock = filelock.FileLock(directory / _LOCK_FILENAME)
    with translate_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(f"another process is training in {directory}") from None
    return lock


def read_config(path: Path, *, require_format_key: bool = True) -> dict[str, Any]:
    """Returns a JSON file, or the `config.json` of a directory, in the current format.

    Raises:
      UserError: If the file is missing or invalid, has a newer format, or has none although
        `require_format_key` is true.
    """
    config_path = path / CONFIG_FILENAME if path.is_dir() else path
    if not config_path.exists():
        raise UserError(_describe_missing_run(path))
    try:
        document = json.loads(config_path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {config_path} as JSON: {error}") from None
    if not isinstance(document, dict) or (
        require_format_key and not isinstance(document.get(FORMAT_KEY), int)
    ):
        raise UserError(f"{config_path} is not the {CONFIG_FILENAME} of an mjx-catpol run")
    document = migrate_config(document)
    if document.get(FORMAT_KEY, FORMAT) != FORMAT:
        raise UserError(
            f"{config_path} has format {document[FORMAT_KEY]}, from a newer mjx-catpol; this "
            f"version reads formats up to {FORMAT}. Upgrade mjx-catpol to open it."
        )
    return document


def read_settings(
    path: Path, env: str | None = None, *, require_task: bool = True
) -> dict[str, Any]:
    """Returns saved settings by name, without validating their values.

    A task file is executable code, so its saved path is never returned: `env` replaces it.

    Args:
      path: A run directory, or a JSON file of settings.
      env: The task that the user specified, if any.
      require_task: Whether the caller will load the task.

    Raises:
      UserError: If `path` is invalid, or if it uses a task file and `env` is missing although
        `require_task` is true, or has another filename.
    """
    document = read_config(path, require_format_key=path.is_dir())
    settings = {name: value for name, value in document.items() if name not in _METADATA_KEYS}
    saved_task = str(settings.get("env")).strip()
    if not saved_task.endswith(".py"):
        return settings
    del settings["env"]
    if env is None:
        if require_task:
            raise UserError(
                f"{path} uses the task file {saved_task}, which is executable code; "
                "to run it, name it with --env"
            )
        return settings
    if Path(env).name != Path(saved_task).name:  # The file may have moved to another directory.
        raise UserError(f"{path} is a run of {Path(saved_task).name}, not of --env {env}")
    return settings | {"env": env}


def is_saved_config(path: Path) -> bool:
    """Returns whether `path` is a run or its `config.json`, rather than other JSON settings."""
    return FORMAT_KEY in read_config(path, require_format_key=False)


def check_checkpoints_not_lost(directory: Path) -> None:
    """Raises `UserError` unless a run without checkpoints was stopped before it saved one."""
    # Formats 1 and 2 do not record this, so any logged progress may have had a checkpoint.
    has_checkpoint = read_config(directory).get(_HAS_CHECKPOINT_KEY)
    if has_checkpoint or (has_checkpoint is None and metrics_file.read_records(directory)):
        raise UserError(
            f"the checkpoints of the run in {directory} are missing; no file was modified. "
            f"Restore {directory / 'checkpoints'}, or train in another --logdir"
        )


def read_spaces(directory: Path) -> Spaces:
    """Returns the observation shapes and the action size of the run in `directory`.

    Raises:
      UserError: If `directory` is not a valid run directory.
    """
    try:
        spaces = read_config(directory)["spaces"]
        obs_shapes = {key: tuple(shape) for key, shape in spaces["obs"].items()}
        return Spaces(obs=obs_shapes, action_size=spaces["action_size"])
    except (KeyError, TypeError, AttributeError):
        raise UserError(
            f"{directory / CONFIG_FILENAME} is corrupt: 'spaces' is missing or invalid"
        ) from None


def write_config(
    config: Config, spaces: Spaces, task_fingerprint: Mapping[str, str], *, has_checkpoint: bool
) -> None:
    """Replaces `config.json` atomically, preserving the package versions of the first call.

    Args:
      config: The settings.
      spaces: The observation shapes and the action size.
      task_fingerprint: The digests that identify a task file. Empty for a task of the suite.
      has_checkpoint: Whether the run has saved a checkpoint.
    """
    directory = config.run_directory
    if is_run_directory(directory):
        versions = read_config(directory).get("versions")
    else:
        versions = _get_package_versions()
    document = {
        FORMAT_KEY: FORMAT,
        **{name: getattr(config, name) for name in FIELDS if name not in _UNSAVED_SETTINGS},
        "spaces": vars(spaces),
        "versions": versions,
        _HAS_CHECKPOINT_KEY: has_checkpoint,
        **({FINGERPRINT_KEY: task_fingerprint} if task_fingerprint else {}),
    }
    temporary_path = directory / _TEMPORARY_CONFIG_FILENAME
    with translate_write_errors(directory):
        temporary_path.write_text(json.dumps(document, indent=2) + "\n")
        sync_to_disk(temporary_path)
        temporary_path.replace(directory / CONFIG_FILENAME)


def warn_if_mujoco_changed(directory: Path) -> None:
    """Warns if the run used another MuJoCo version, whose dynamics or frames may differ."""
    saved_version = (read_config(directory).get("versions") or {}).get("mujoco")
    installed_version = _get_package_versions().get("mujoco")
    if saved_version != installed_version:
        print_warning(
            f"{directory} was trained with MuJoCo {saved_version}, but {installed_version} is "
            "installed; scores may differ"
        )


@contextlib.contextmanager
def translate_write_errors(directory: Path) -> Iterator[None]:
    """Converts an `OSError`, such as a full disk, to a `RunError` that names `directory`."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"cannot write to {directory}: {error.strerror or error}. Earlier checkpoints are "
            "intact; fix the cause, then repeat the command to resume the run."
        ) from None


def _is_empty(directory: Path) -> bool:
    """Ignores the files that a process leaves if it is killed before writing `config.json`."""
    return set(os.listdir(directory)) <= {_LOCK_FILENAME, _TEMPORARY_CONFIG_FILENAME}


def _get_package_versions() -> dict[str, str]:
    versions = {}
    for package in _VERSIONED_PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _describe_missing_run(path: Path) -> str:
    if not path.exists():
        return f"no run at {path}"
    nested_runs = sorted(
        config_path.parent
        for depth in (1, 2, 3)  # The default layout is <task>/<policy>/<seed>.
        for config_path in path.glob("*/" * depth + CONFIG_FILENAME)
    )
    hint = f"; runs inside it: {', '.join(map(str, nested_runs[:3]))}" if nested_runs else ""
    return f"{path} is not a run: it has no {CONFIG_FILENAME}{hint}"
