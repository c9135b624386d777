"""Stores traced programs in the persistent cache, which otherwise saves only their compilation."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import pickle
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from mjx_catpol.backend import cache

# The distributions whose code runs while a program is traced.
_TRACED_DISTRIBUTIONS = ("jax", "jaxlib", "flax", "optax", "mujoco", "mujoco-mjx", "numpy")
# These are part of XLA, but `jax.export` does not guarantee them across its versions.
_UNSTABLE_CUSTOM_CALLS = ("__gpu$xla.gpu.ptx", "LayoutConstraint")

_warning_categories: set[type[Warning]] = set()  # of all traces of this process


def cache_trace[T](function: Callable[..., T], key: str | None) -> Callable[..., T]:
    """Returns `function`, for `jax.jit`, with its trace shared between processes.

    Args:
      function: A function of pytrees of arrays, which is neither differentiated nor vectorized.
      key: Identifies everything that `function` depends on besides its arguments, this package's
        files, JAX's options, the libraries and the devices. None disables the cache.
    """
    if key is None:
        return function

    @functools.wraps(function)
    def call_stored_trace(*args: Any) -> T:
        leaves, in_tree = jax.tree.flatten(args)
        avals = [jax.typeof(leaf) for leaf in leaves]
        entry_key = (function.__qualname__, key, str(in_tree), avals, _describe_process())
        if (contents := cache.read_entry(entry_key)) is None:
            try:
                with warnings.catch_warnings(record=True) as caught:
                    contents = _export_function(function, in_tree, avals)
            except ValueError as error:
                if "custom call" not in str(error):
                    raise
                return function(*args)  # It calls a handler that another process may lack.
            for warning in caught:
                warnings.warn(warning.message, stacklevel=1)
                _warning_categories.add(warning.category)
            # A replaced kernel warns only in the first trace. The next process must retry it.
            if RuntimeWarning not in _warning_categories:
                cache.write_entry(entry_key, contents)
        # An exported program rounds differently, so it is used even if it was not stored.
        exported, out_tree = pickle.loads(contents)
        return jax.tree.unflatten(out_tree, exported.call(*leaves))

    return call_stored_trace


def _export_function(function: Callable[..., Any], in_tree: Any, avals: list[Any]) -> bytes:
    out_trees = []

    def call_with_leaves(*leaves: jax.Array) -> list[jax.Array]:
        results, out_tree = jax.tree.flatten(function(*jax.tree.unflatten(in_tree, leaves)))
        out_trees.append(out_tree)
        return results

    checks = list(map(jax.export.DisabledSafetyCheck.custom_call, _UNSTABLE_CUSTOM_CALLS))
    exported = jax.export.export(jax.jit(call_with_leaves), disabled_checks=checks)(*avals)
    return pickle.dumps((dataclasses.replace(exported, _get_vjp=None), *out_trees))


def _describe_process() -> tuple[Any, ...]:
    options = {name: x for name, x in jax.config.values.items() if "cache" not in name}
    devices = [(device.device_kind, device.client.platform_version) for device in jax.devices()]
    return _digest_installation(), sorted(options.items()), devices


@functools.cache
def _digest_installation() -> str:
    versions = [sys.version, *map(importlib.metadata.version, _TRACED_DISTRIBUTIONS)]
    digest = hashlib.sha256(repr(versions).encode())
    for path in sorted(Path(__file__).parents[1].rglob("*")):
        if path.suffix in (".py", ".xml"):
            digest.update(path.read_bytes())
    return digest.hexdigest()
