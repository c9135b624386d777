"""Durable file writes."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from mjx_catpol.errors import RunError


def sync_to_disk(path: Path) -> None:
    """Calls `fsync` on a file or directory, so that it survives a power failure."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Replaces the file `path` if the block succeeds, and otherwise leaves it unchanged.

    Args:
      path: The destination. Missing parent directories are created.

    Yields:
      The absolute temporary path to write, which has the filename of `path`.

    Raises:
      RunError: If the block or the replacement raises `OSError`.
    """
    try:
        destination = path.resolve()  # A symbolic link is preserved.
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=destination.parent) as directory:
            temporary_path = Path(directory, path.name)
            yield temporary_path
            sync_to_disk(temporary_path)
            temporary_path.replace(destination)
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror or error}") from None
