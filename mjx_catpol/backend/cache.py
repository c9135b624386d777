"""The persistent cache: JAX's compiled programs, and this package's own entries beside them."""

import contextlib
import functools
import hashlib
import os
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache
from jax._src.lru_cache import LRUCache

_MAX_CACHE_BYTES = 2 * 10**9
_CHECKSUM_SIZE = hashlib.sha256().digest_size


def enable_compilation_cache() -> None:
    """Caches up to 2 GB of compiled programs in `~/.cache/mjx-catpol`, if that is writable.

    `JAX_COMPILATION_CACHE_DIR` selects another directory, `JAX_COMPILATION_CACHE_MAX_SIZE` sets
    the limit in bytes, and `JAX_ENABLE_COMPILATION_CACHE=0` disables the cache.
    """
    options = jax.config.values
    if not options["jax_enable_compilation_cache"]:
        return
    _install_corrupt_entry_eviction()
    if options["jax_compilation_cache_dir"]:
        return
    try:
        directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mjx-catpol")
        directory.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):  # `Path.home` raises RuntimeError if there is no home.
        return
    if os.access(directory, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(directory))
        if options["jax_compilation_cache_max_size"] < 0:
            jax.config.update("jax_compilation_cache_max_size", _MAX_CACHE_BYTES)


def _is_cache_enabled() -> bool:
    """Returns whether JAX has a persistent cache."""
    options = jax.config.values
    return bool(options["jax_enable_compilation_cache"] and options["jax_compilation_cache_dir"])


def read_entry(key: object) -> bytes | None:
    """Returns the contents that were written for an equal `repr(key)`, if they are intact."""
    if not _is_cache_enabled():
        return None
    with contextlib.suppress(OSError):  # A cache that fails only costs time.
        store, name = _open_store(), _get_entry_name(key)
        if (entry := store.get(name)) is not None:
            checksum, contents = entry[:_CHECKSUM_SIZE], entry[_CHECKSUM_SIZE:]
            if checksum == hashlib.sha256(contents).digest():
                return contents
            (store.path / f"{name}-cache").unlink()
    return None


def write_entry(key: object, contents: bytes) -> None:
    """Stores `contents`, which count toward the cache's size limit, if the cache is enabled."""
    if _is_cache_enabled():
        with contextlib.suppress(OSError):
            _open_store().put(_get_entry_name(key), hashlib.sha256(contents).digest() + contents)


def _open_store() -> LRUCache:
    options = jax.config.values
    max_size = options["jax_compilation_cache_max_size"]
    return LRUCache(options["jax_compilation_cache_dir"], max_size=max_size)


def _get_entry_name(key: object) -> str:
    return f"mjx_catpol-{hashlib.sha256(repr(key).encode()).hexdigest()}"


@functools.cache
def _install_corrupt_entry_eviction() -> None:
    """Makes JAX delete an entry that it cannot decode, so that the recompiled one replaces it.

    JAX writes entries non-atomically and never overwrites one, and has no public hook for this.
    """
    read_executable = compilation_cache.get_executable_and_time

    def read_or_evict_entry(cache_key: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return read_executable(cache_key, *args, **kwargs)
        except Exception as error:  # The type depends on the codec and on the backend.
            if not isinstance(error, OSError):  # Such as a lock timeout; the entry may be valid.
                directory = jax.config.values["jax_compilation_cache_dir"]
                Path(directory, f"{cache_key}-cache").unlink(missing_ok=True)
            raise

    compilation_cache.get_executable_and_time = read_or_evict_entry
