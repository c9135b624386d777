"""Serializes pytrees of arrays with orbax. Any set of devices can restore them."""

import contextlib
import errno
import logging
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from mjx_catpol.errors import UserError

if TYPE_CHECKING:
    import orbax.checkpoint as ocp

_WRITE_ERROR_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO)


def flatten_by_name(tree: object) -> dict[str, Any]:
    """Returns the leaves of `tree` by dotted key path, such as `replay.rows.action`."""
    return {_format_key_path(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def unflatten_by_name[T](abstract_tree: T, arrays: Mapping[str, jax.Array]) -> T:
    """Returns `arrays` in the structure of `abstract_tree`: the inverse of `flatten_by_name`."""
    return jax.tree.map_with_path(lambda path, _: arrays[_format_key_path(path)], abstract_tree)


def write_arrays(directory: Path, arrays: dict[str, jax.Array]) -> None:
    """Writes `arrays` to the new `directory`. Every host must call this.

    Raises:
      OSError: If the file system rejects a write.
    """
    original_hook, asyncio_logger = sys.unraisablehook, logging.getLogger("asyncio")
    logger_was_disabled = asyncio_logger.disabled

    def filter_unraisable(event: "sys.UnraisableHookArgs") -> None:
        if str(event.exc_value) != "Event loop is closed":
            original_hook(event)

    # After one write fails, every pending write prints its own traceback at some later time.
    # The hook and the logger are therefore restored only on success.
    sys.unraisablehook, asyncio_logger.disabled = filter_unraisable, True
    try:
        with make_orbax_path(directory) as path:
            _make_checkpointer().save(path, arrays)
    except ValueError as error:  # TensorStore reports I/O errors as ValueError.
        for code in _WRITE_ERROR_CODES:
            if os.strerror(code) in str(error):
                raise OSError(code, os.strerror(code)) from error
        raise
    sys.unraisablehook, asyncio_logger.disabled = original_hook, logger_was_disabled


def read_arrays(
    directory: Path, abstract_arrays: dict[str, jax.ShapeDtypeStruct]
) -> dict[str, jax.Array]:
    """Returns the arrays in `directory`, with the shardings of `abstract_arrays`.

    Raises:
      UserError: If the arrays are missing, or their names, shapes or dtypes differ from those of
        `abstract_arrays`.
    """
    checkpointer = _make_checkpointer()
    with make_orbax_path(directory) as path:
        metadata: Any = checkpointer.metadata(path).item_metadata
        if metadata is None:
            raise UserError(
                f"{directory} holds no arrays; mjx-catpol 0.1.0 did not store them if the path of "
                "the run had a backslash"
            )
        stored_types, expected_types = map(_describe_arrays, (metadata.tree, abstract_arrays))
        for name in sorted(stored_types | expected_types):
            # orbax would cast another dtype without an error.
            if stored_types.get(name) != expected_types.get(name):
                raise UserError(
                    f"{directory} does not match the run's settings and task: {name} is "
                    f"{stored_types.get(name, 'absent')}, "
                    f"expected {expected_types.get(name, 'absent')}"
                )
        return checkpointer.restore(path, abstract_arrays)


@contextlib.contextmanager
def make_orbax_path(directory: Path) -> Iterator[Path]:
    """Yields a path to `directory` that orbax interprets literally.

    orbax replaces backslashes by slashes and expands glob characters, so a save would succeed but
    could not be restored. It also rejects names that are not UTF-8.
    """
    parent = directory.parent.resolve()
    if re.fullmatch(r"[\w/. -]*", str(parent), re.ASCII):
        yield parent / directory.name
        return
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as link_directory:
        link = Path(link_directory, "checkpoint")
        link.symlink_to(parent)
        yield link / directory.name


def _describe_arrays(arrays: Mapping[str, Any]) -> dict[str, str]:
    """Returns the dtype and shape of each array, such as `float32[8, 3]`."""
    return {name: f"{array.dtype}{list(array.shape)}" for name, array in arrays.items()}


def _format_key_path(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _make_checkpointer() -> "ocp.Checkpointer":
    import orbax.checkpoint as ocp  # Deferred: 0.5 s that would delay a new run's first update.

    logging.getLogger("absl").setLevel(logging.CRITICAL)  # orbax also raises the errors it logs.
    return ocp.Checkpointer(ocp.StandardCheckpointHandler())
