"""Utilities for running this package in a child process."""

import os
from pathlib import Path


def make_child_environment(**overrides: str) -> dict[str, str]:
    """Returns environment variables with which a child imports this copy of the package.

    Args:
      **overrides: Variables to set in addition to those of this process.
    """
    search_paths = filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(search_paths)} | overrides


def get_last_error_line(stderr: str, exit_status: int) -> str:
    """Returns the last line of a child's `stderr`, or its `exit_status` if there is no output."""
    return (stderr.strip().splitlines() or [f"exit status {exit_status}"])[-1]
