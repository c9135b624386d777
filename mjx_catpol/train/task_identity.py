"""Checks that a task file still defines the task on which a run was trained."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from mjx_catpol.envs import fingerprint, names
from mjx_catpol.errors import UserError
from mjx_catpol.storage import run_directory


def compute_task_fingerprint(task: str) -> dict[str, str]:
    """Returns the fingerprint of a task file, or none for a task that its name identifies."""
    return {} if task in names.SUITE else fingerprint.compute_fingerprint(task)


def check_task_unchanged(directory: Path, task: str, task_fingerprint: Mapping[str, str]) -> None:
    """Compares a task with that of the run in `directory`.

    Args:
      directory: The run directory.
      task: The task's resolved name or path.
      task_fingerprint: The result of `compute_task_fingerprint(task)`.

    Raises:
      UserError: If they differ. The message names each component that does.
    """
    document = run_directory.read_config(directory)
    saved_task = str(document.get("env"))
    saved_fingerprint = document.get(run_directory.FINGERPRINT_KEY) or {}
    if task_fingerprint and not saved_fingerprint:  # Formats 1 and 2 have only the path.
        with contextlib.suppress(OSError, SyntaxError):
            saved_fingerprint = fingerprint.compute_source_fingerprint(Path(saved_task))
    if differences := fingerprint.find_differences(saved_fingerprint, task_fingerprint):
        subject = "it has changed" if task == saved_task else f"--env {task} differs"
        raise UserError(
            f"the run in {directory} was trained on {saved_task}, and {subject} in: "
            f"{', '.join(differences)}. Use the original task, or train in another --logdir"
        )
