"""Identifies the task of a task file by digests of its code, its parameters and its model.

The digests do not depend on the file's directory, comments, formatting or line endings.
"""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import numbers
import os
import site
import sysconfig
import types
from collections.abc import Container, Iterator, Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path

import jax
import mujoco
import numpy as np

from mjx_catpol.envs.registry import TASK_MODULE_NAME, make_task

_TASK_FUNCTIONS = ("reset", "observe", "reward")
_TASK_OPTIONS = ("substeps", "edited", "camera", "episode_length")
_SOURCE_KEY = "the task file's code"
_MODEL_KEY_PREFIX = "model."
_MUJOCO_VERSION_KEY = "mujoco"
_DECIMAL_COUNT = 9  # Discards rounding errors, which differ between machines.
_DEVICE_DIGIT_COUNT = 4  # The same for float32 results, which differ between a CPU and a GPU.


def compute_fingerprint(path: str) -> dict[str, str]:
    """Executes the task file at `path`, and returns a digest for each component of its task."""
    task = make_task(path)
    modules: dict[str, Path] = {}
    _collect_local_modules(Path(path), package=None, modules=modules)
    parameters: dict[str, list[str]] = {}
    collector = _ParameterCollector({TASK_MODULE_NAME, *modules}, parameters)
    for name in _TASK_FUNCTIONS:
        collector.visit_value(name, getattr(task, name))
    return {
        **compute_source_fingerprint(Path(path)),
        **{f"module {name}": _digest_source(source) for name, source in modules.items()},
        **{f"Task.{name}": _digest_value(getattr(task, name)) for name in _TASK_OPTIONS},
        **{f"variable {name}": _digest_value(digests) for name, digests in parameters.items()},
        **_digest_model(task.model),
        _MUJOCO_VERSION_KEY: mujoco.__version__,
    }


def compute_source_fingerprint(path: Path) -> dict[str, str]:
    """Returns the part of a fingerprint that needs no execution of the task file at `path`."""
    return {_SOURCE_KEY: _digest_source(path)}


def find_differences(first: Mapping[str, str], second: Mapping[str, str]) -> list[str]:
    """Returns the names of the components that both fingerprints have, with different digests."""
    names = [name for name in first if name in second and first[name] != second[name]]
    if _MUJOCO_VERSION_KEY in names:  # Each version compiles a model to different arrays.
        names.remove(_MUJOCO_VERSION_KEY)
        return [name for name in names if not name.startswith(_MODEL_KEY_PREFIX)]
    return names


class _ParameterCollector:
    """Digests the numbers, arrays and strings that functions capture, by variable name.

    These can come from data files and environment variables, which the code does not identify.
    """

    def __init__(self, module_names: Container[str], digests: dict[str, list[str]]) -> None:
        self._module_names, self._digests = module_names, digests
        self._visited: dict[int, object] = {}  # The reference prevents reuse of the ID.

    def visit_value(self, name: str, value: object) -> None:
        is_text = isinstance(value, str) and os.sep not in value  # A path changes on a move.
        if is_text or isinstance(value, numbers.Real | np.generic | np.ndarray | jax.Array):
            self._digests.setdefault(name, []).append(_digest_value(value))
        elif id(value) not in self._visited:
            self._visited[id(value)] = value
            for child_name, child in self._list_children(name, value):
                self.visit_value(child_name, child)

    def _list_children(self, name: str, value: object) -> Iterator[tuple[str, object]]:
        if isinstance(value, list | tuple | dict):
            yield from ((name, x) for x in (value.values() if isinstance(value, dict) else value))
        elif isinstance(value, functools.partial):
            yield from ((name, (value.func, value.args)), *value.keywords.items())
        elif isinstance(value, types.MethodType):
            yield name, (value.__func__, value.__self__)
        elif isinstance(value, types.FunctionType):
            if value.__globals__.get("__name__") in self._module_names:
                yield from _list_captured_variables(value)
        elif type(value).__module__ in self._module_names:
            yield from getattr(value, "__dict__", {}).items()
        if callable(value) and hasattr(value, "__wrapped__"):  # As from `jax.jit`.
            yield name, value.__wrapped__


def _list_captured_variables(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    """Yields the defaults, closure variables and global variables that `function` reads."""
    yield f"defaults of {function.__name__}", (function.__defaults__, function.__kwdefaults__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell of an unassigned variable is empty.
            yield name, cell.cell_contents
    code_objects, names = [function.__code__], set[str]()
    while code_objects:
        code = code_objects.pop()
        code_objects += [const for const in code.co_consts if isinstance(const, types.CodeType)]
        names.update(code.co_names)
    for name in sorted(names & function.__globals__.keys()):
        yield name, function.__globals__[name]


def _collect_local_modules(path: Path, package: str | None, modules: dict[str, Path]) -> None:
    """Adds the modules that `path` imports, directly or not, other than installed ones."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [parent, *(f"{parent}.{alias.name}" for alias in node.names)]
        else:
            continue
        for name in names:
            if name not in modules and (spec := _find_local_spec(name)) and spec.origin:
                modules[name] = Path(spec.origin)
                _collect_local_modules(modules[name], spec.parent, modules)


def _find_local_spec(name: str) -> ModuleSpec | None:
    """Returns the spec of a source module or namespace package that is not installed."""
    parent = name.rpartition(".")[0]
    if parent and not _find_local_spec(parent):  # `find_spec` would import an installed parent.
        return None
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):  # `name` is an attribute of its parent.
        return None
    if spec is None or spec.origin is None:
        return spec
    installed_roots = (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        str(Path(__file__).parents[1]),
    )
    is_installed = any(Path(spec.origin).is_relative_to(root) for root in installed_roots)
    return spec if spec.origin.endswith(".py") and not is_installed else None


def _digest_source(path: Path) -> str:
    return _digest_text(repr(_serialize_syntax(ast.parse(path.read_bytes()))))


def _serialize_syntax(node: object) -> object:
    """Omits docstrings, and empty fields, which each Python version adds to `ast.dump`."""
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.AST):
        fields = {name: _serialize_syntax(value) for name, value in ast.iter_fields(node) if value}
        return type(node).__name__, fields
    if isinstance(node, list):
        return [
            _serialize_syntax(child)
            for child in node
            if not (isinstance(child, ast.Expr) and isinstance(child.value, ast.Constant))
        ]
    return node


def _digest_model(model: mujoco.MjModel) -> dict[str, str]:
    """Returns a digest for each prefix of `mjModel`'s arrays, and for its option structs."""
    groups: dict[str, list[object]] = {"names": [model.names]}
    for name in dir(model):
        prefix, _, suffix = name.partition("_")
        # Addresses of asset paths and the sparsity patterns, in uppercase, identify nothing.
        if prefix.islower() and suffix != "pathadr":
            value = getattr(model, name)
            if isinstance(value, np.ndarray):
                groups.setdefault(f"{prefix}_*" if suffix else name, []).append(value)
    for name in ("opt", "vis", "stat"):
        groups[name] = _list_struct_values(getattr(model, name))
    return {
        _MODEL_KEY_PREFIX + name: _digest_text("".join(map(_digest_value, values)))
        for name, values in groups.items()
    }


def _list_struct_values(struct: object) -> list[object]:
    if isinstance(struct, numbers.Real | np.ndarray):
        return [struct]
    fields = (getattr(struct, name) for name in dir(struct) if not name.startswith("_"))
    return [value for x in fields if not callable(x) for value in _list_struct_values(x)]


def _digest_value(value: object) -> str:
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    if isinstance(value, jax.Array) and array.dtype == np.float32:
        mantissa, exponent = np.frexp(array)
        array = np.ldexp(mantissa.round(_DEVICE_DIGIT_COUNT), exponent)
    if array.dtype.kind == "f":  # Adding 0 converts -0.0 to 0.0.
        array = (array.astype(np.float64).round(_DECIMAL_COUNT) + 0.0).astype(np.float32)
    if array.dtype.kind == "O":  # Its bytes are memory addresses.
        array = array.astype(str)
    return _digest_text(f"{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}")


def _digest_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
