"""Checkpoints: orbax arrays in `checkpoints/<serial>/`, with checksums in a manifest, `seal.json`.

A checkpoint is written to a temporary directory and renamed atomically, so SIGKILL or a full disk
cannot corrupt the earlier ones.
"""

import dataclasses
import json
import os
import shutil
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import jax
import jax.numpy as jnp

from mjx_catpol.backend import cluster
from mjx_catpol.errors import UserError
from mjx_catpol.storage import array_trees
from mjx_catpol.storage.migrations import (
    FORMAT,
    FORMAT_KEY,
    UNVERSIONED_CHECKPOINT_FORMAT,
    get_stored_name,
    migrate_counters,
)
from mjx_catpol.storage.run_directory import translate_write_errors
from mjx_catpol.system.console import print_warning
from mjx_catpol.system.files import sync_to_disk

_RETAINED_CHECKPOINT_COUNT = 2
_MANIFEST_FILENAME = "seal.json"
_TEMPORARY_DIRECTORY_NAME = "partial"
_READ_BLOCK_BYTES = 1 << 22
# The policy's weights are a separate orbax item, so that loading a policy does not read replay.
_WEIGHTS_ITEM, _STATE_ITEM = "weights", "rest"
_WEIGHTS_PREFIX = "learner.averaged_weights."


@dataclasses.dataclass
class RunCounters:
    """The progress of a run, in Python numbers, which cannot overflow.

    Attributes:
      step: Control steps, summed over all environments.
      updates: Learner updates.
      seconds: Wall-clock time over all calls, including compilation.
      logged_step: The step of the last line of `metrics.jsonl`.
      evaluated: Whether the last line holds the final evaluation of the current weights.
    """

    step: int = 0
    updates: int = 0
    seconds: float = 0.0
    logged_step: int = 0
    evaluated: bool = False


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A saved checkpoint, as its manifest describes it."""

    path: Path
    counters: RunCounters
    format_version: int


class CheckpointStore:
    """The checkpoints of one run directory."""

    def __init__(self, run_directory: Path) -> None:
        self._run_directory = run_directory
        self._root = run_directory.absolute() / "checkpoints"
        self._temporary_directory = self._root / _TEMPORARY_DIRECTORY_NAME

    def save_state(self, state: object, counters: RunCounters) -> None:
        """Saves a checkpoint and deletes all but the latest two. Every host must call this.

        Args:
          state: The training loop's state, a pytree of arrays.
          counters: The progress of the run at `state`.

        Raises:
          RunError: If a write fails. Earlier checkpoints are unchanged.
        """
        arrays = array_trees.flatten_by_name(state)
        cluster.run_on_leader(self._remove_temporary_directory)
        try:
            with translate_write_errors(self._run_directory):
                for item, stored_names in _group_stored_names(arrays, FORMAT).items():
                    array_trees.write_arrays(
                        self._temporary_directory / item, _rename_keys(arrays, stored_names)
                    )
            cluster.run_on_leader(lambda: self._commit_checkpoint(counters))
        finally:
            if cluster.is_leader():
                self._remove_temporary_directory()

    def find_latest(self) -> Checkpoint | None:
        """Returns the latest checkpoint, if any, without verifying its arrays."""
        paths = self._list_paths()
        return _read_checkpoint(paths[-1], verified_prefix=None) if paths else None

    def find_latest_valid(self, file_prefix: str = "") -> Checkpoint | None:
        """Returns the latest checkpoint whose checksums match, and warns of each later one.

        Args:
          file_prefix: Only files whose relative path starts with this are verified, for example
            "weights" before `restore_weights`.

        Returns:
          The checkpoint, or None if the run has no checkpoints.

        Raises:
          UserError: If every checkpoint is corrupt.
        """
        paths = self._list_paths()
        for path in reversed(paths):
            try:
                return _read_checkpoint(path, verified_prefix=file_prefix)
            except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
                print_warning(f"checkpoint {path} is corrupt ({error}); trying the previous one")
        if paths:
            raise UserError(f"every checkpoint in {self._root} is corrupt; no file was modified")
        return None

    def quarantine_corrupt(self) -> None:
        """Renames the checkpoints after the latest valid one, so that retention ignores them."""
        latest_valid = self.find_latest_valid()
        with translate_write_errors(self._run_directory):
            for path in self._list_paths():
                if latest_valid and int(path.name) > int(latest_valid.path.name):
                    path.rename(path.with_name(f"damaged-{path.name}-{os.urandom(3).hex()}"))

    def _list_paths(self) -> list[Path]:
        """Returns the committed checkpoint directories, oldest first."""
        paths = (path for path in self._root.glob("*") if path.name.isdecimal())
        return sorted(paths, key=lambda path: int(path.name))

    def _commit_checkpoint(self, counters: RunCounters) -> None:
        with translate_write_errors(self._run_directory):
            _write_manifest(self._temporary_directory, counters)
            for path in (*self._temporary_directory.rglob("*"), self._temporary_directory):
                sync_to_disk(path)
            previous_paths = self._list_paths()
            serial = int(previous_paths[-1].name) + 1 if previous_paths else 1
            self._temporary_directory.rename(self._root / f"{serial:06d}")
            sync_to_disk(self._root)
            for path in previous_paths[: 1 - _RETAINED_CHECKPOINT_COUNT]:
                # Renamed first, so that an interrupted deletion leaves no invalid checkpoint.
                shutil.rmtree(path.rename(self._temporary_directory))

    def _remove_temporary_directory(self) -> None:
        shutil.rmtree(self._temporary_directory, ignore_errors=True)


def restore_state[T](checkpoint: Checkpoint, abstract_state: T) -> T:
    """Returns the training loop's state, migrated from the format of `checkpoint`.

    Args:
      checkpoint: The checkpoint to read.
      abstract_state: The state with `jax.ShapeDtypeStruct` leaves, which give the shardings.

    Raises:
      UserError: If the stored names, shapes or dtypes differ from those of `abstract_state`.
    """
    abstract_arrays = array_trees.flatten_by_name(abstract_state)
    arrays: dict[str, jax.Array] = {}
    for item, names in _group_stored_names(abstract_arrays, checkpoint.format_version).items():
        stored = array_trees.read_arrays(
            checkpoint.path / item, _rename_keys(abstract_arrays, names)
        )
        arrays |= {name: stored[stored_name] for name, stored_name in names.items()}
    for name in sorted(abstract_arrays.keys() - arrays.keys()):
        array = abstract_arrays[name]
        arrays[name] = jnp.zeros(array.shape, array.dtype, device=array.sharding)
    return array_trees.unflatten_by_name(abstract_state, arrays)


def restore_weights[T](checkpoint: Checkpoint, abstract_weights: T) -> T:
    """Returns only the policy's averaged weights. The arguments are as for `restore_state`."""
    arrays = array_trees.read_arrays(
        checkpoint.path / _WEIGHTS_ITEM, array_trees.flatten_by_name(abstract_weights)
    )
    return array_trees.unflatten_by_name(abstract_weights, arrays)


def _group_stored_names(names: Iterable[str], format_version: int) -> dict[str, dict[str, str]]:
    """Returns `{orbax item: {name in the state: name in the item}}`."""
    items: dict[str, dict[str, str]] = {_WEIGHTS_ITEM: {}, _STATE_ITEM: {}}
    for name in names:
        if name.startswith(_WEIGHTS_PREFIX):
            items[_WEIGHTS_ITEM][name] = name.removeprefix(_WEIGHTS_PREFIX)
        elif stored_name := get_stored_name(name, format_version):
            items[_STATE_ITEM][name] = stored_name
    return items


def _rename_keys[T](values: Mapping[str, T], new_keys: Mapping[str, str]) -> dict[str, T]:
    """Returns the entries of `values` that `new_keys` lists, under their new keys."""
    return {new_key: values[key] for key, new_key in new_keys.items()}


def _write_manifest(directory: Path, counters: RunCounters) -> None:
    checksums = {
        path.relative_to(directory).as_posix(): _compute_file_checksum(path)
        for path in sorted(directory.rglob("*"))
        if path.is_file()
    }
    manifest = {FORMAT_KEY: FORMAT, "position": dataclasses.asdict(counters), "files": checksums}
    manifest["checksum"] = _compute_json_checksum(manifest)
    (directory / _MANIFEST_FILENAME).write_text(json.dumps(manifest, indent=1))


def _read_checkpoint(directory: Path, verified_prefix: str | None) -> Checkpoint:
    """Reads the manifest, and verifies the files under `verified_prefix` unless it is None."""
    manifest = json.loads((directory / _MANIFEST_FILENAME).read_bytes())
    if manifest.pop("checksum") != _compute_json_checksum(manifest):
        raise ValueError(f"checksum mismatch in {_MANIFEST_FILENAME}")
    for name, checksum in manifest["files"].items():
        is_selected = verified_prefix is not None and name.startswith(verified_prefix)
        if is_selected and _compute_file_checksum(directory / name) != checksum:
            raise ValueError(f"checksum mismatch in {name}")
    return Checkpoint(
        path=directory,
        counters=RunCounters(**migrate_counters(manifest["position"])),
        format_version=manifest.get(FORMAT_KEY, UNVERSIONED_CHECKPOINT_FORMAT),
    )


def _compute_json_checksum(document: object) -> int:
    return zlib.crc32(json.dumps(document, sort_keys=True).encode())


def _compute_file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_READ_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum
