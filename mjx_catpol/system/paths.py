"""Validates output paths before the computation whose result they will receive."""

import os
from collections.abc import Sequence
from pathlib import Path

from mjx_catpol.errors import UserError

FIGURE_SUFFIXES = (".png", ".svg", ".pdf")
VIDEO_SUFFIXES = (".mp4", ".gif")


def check_output_path(
    path: str | os.PathLike[str], flag: str, suffixes: Sequence[str] = ()
) -> Path:
    """Checks that an output file or directory can be created, without creating it.

    Args:
      path: The output path.
      flag: The flag to name in error messages.
      suffixes: The allowed suffixes of an output file. If empty, `path` is a directory.

    Returns:
      `path`, with `~` expanded.

    Raises:
      UserError: If `path` has another suffix or is not writable.
    """
    path = Path(path).expanduser()
    if suffixes and path.suffix.lower() not in suffixes:
        raise UserError(f"{flag} must end in {' or '.join(suffixes)}, not {path.name!r}")
    ancestor = find_existing_ancestor(path.parent if suffixes else path)
    is_protected = suffixes and path.exists() and not (path.is_file() and os.access(path, os.W_OK))
    if is_protected or not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
        raise UserError(f"{flag} {path} cannot be written")
    return path


def find_existing_ancestor(path: Path) -> Path:
    """Returns `path` if it exists, and otherwise its nearest ancestor that does."""
    return next(ancestor for ancestor in (path, *path.absolute().parents) if ancestor.exists())
