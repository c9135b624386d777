"""`mjx-catpol parity`."""

import dataclasses
import importlib.metadata
import json
import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, TextIO

from mjx_catpol.commands import flags, output
from mjx_catpol.config.settings import validate_settings
from mjx_catpol.envs import names
from mjx_catpol.errors import UserError
from mjx_catpol.eval.dm_control_env import require_opengl
from mjx_catpol.parity.metrics import Metric
from mjx_catpol.system import paths
from mjx_catpol.system.dm_control import require_dm_control


class _Column(NamedTuple):
    title: str
    format_spec: str


_COLUMNS = {
    "observation": _Column("obs error", ".1e"),
    "reward": _Column("reward error", ".1e"),
    "outliers": _Column("outliers", ".2%"),
    "starts": _Column("starts p", ".2g"),
    "returns": _Column("returns p", ".2g"),
    "horizon": _Column("horizon", ".0f"),
    "own_horizon": _Column("dm_control's", ".0f"),
    "frames": _Column("frame dB", ".1f"),
    "moving": _Column("moving dB", ".1f"),
}


@dataclasses.dataclass(frozen=True)
class Flags:
    """Compare tasks with the installed dm_control. Exits with 1 if a metric misses its limit."""

    env: str = "all"
    """A task, a comma-separated list of tasks, or all."""
    obs: Literal["both", "state", "pixels"] = "both"
    """The observations to compare. Pixels need OpenGL; state does not."""
    quick: bool = False
    """Use fewer states and frames, shorter returns, and no float64 rollouts."""
    seed: int = 0
    """Seed of the initial states and actions. Seeds other than 0 have wider limits."""
    pictures: Path | None = None
    """A directory for TASK.png: dm_control's frames, the port's, and 4 times their difference."""
    json: bool = False
    """Print one JSON document on standard output, and the table on standard error."""


def main(argv: list[str]) -> int:
    """Runs the command. Returns 0 if every metric is within its limit, and 1 otherwise."""
    options = flags.parse_flags(Flags, argv, "mjx-catpol parity")
    task_names = names.resolve_suite_tasks(options.env)
    validate_settings({"seed": options.seed})
    compare_state, compare_pixels = options.obs != "pixels", options.obs != "state"
    if options.pictures and not compare_pixels:
        raise UserError("--pictures needs --obs pixels or both")
    image_directory = options.pictures and paths.check_output_path(options.pictures, "--pictures")
    require_dm_control()
    if compare_pixels:
        require_opengl(hint="--obs state does not need it")
    if image_directory:
        image_directory.mkdir(parents=True, exist_ok=True)

    # Deferred, so that invalid flags are rejected before JAX loads.
    import jax

    from mjx_catpol.backend import cache
    from mjx_catpol.parity.check import check_parity
    from mjx_catpol.parity.port import load_port

    cache.enable_compilation_cache()
    results: dict[str, list[Metric]] = {}
    port = None
    for name in task_names:
        if port and names.SUITE[port.name][0] != names.SUITE[name][0]:
            jax.clear_caches()  # Each domain's programs take hundreds of megabytes.
        port = load_port(name, previous=port)
        results[name] = check_parity(
            port,
            quick=options.quick,
            seed=options.seed,
            state=compare_state,
            pixels=compare_pixels,
            image_path=image_directory and image_directory / f"{name}.png",
        )
        _print_row(
            name,
            results[name],
            name_width=max(map(len, task_names)),
            with_header=len(results) == 1,
            file=sys.stderr if options.json else sys.stdout,
        )
    passed = all(metric.passed for metrics in results.values() for metric in metrics)
    if options.json:
        device_kind = jax.devices()[0].device_kind
        print(json.dumps({"passed": passed} | _make_report(results, options, device_kind)))
    return 0 if passed else 1


def _print_row(
    name: str, metrics: Sequence[Metric], *, name_width: int, with_header: bool, file: TextIO
) -> None:
    titles = ["task", *(_COLUMNS[metric.name].title for metric in metrics), "result"]
    widths = [name_width, *map(len, titles[1:])]
    if with_header:
        print(output.format_table_header(titles, widths), file=file)
    cells = [format(metric.value, _COLUMNS[metric.name].format_spec) for metric in metrics]
    failed_names = [metric.name for metric in metrics if not metric.passed]
    result = f"MISS: {', '.join(failed_names)}" if failed_names else "ok"
    print(output.format_table_row([name, *cells, result], widths), file=file, flush=True)


def _make_report(
    results: Mapping[str, Sequence[Metric]], options: Flags, device_kind: str
) -> dict[str, object]:
    return {
        "tasks": {name: _make_task_report(metrics) for name, metrics in results.items()},
        "versions": {
            package: importlib.metadata.version(package)
            for package in ("mujoco", "dm_control", "jax")
        },
        "seed": options.seed,
        "quick": options.quick,
        "device": device_kind,
    }


def _make_task_report(metrics: Sequence[Metric]) -> dict[str, object]:
    report: dict[str, object] = {"passed": all(metric.passed for metric in metrics)}
    for metric in metrics:
        value = None if math.isnan(metric.value) else metric.value  # JSON has no NaN.
        report[metric.name] = {"value": value, "limit": metric.limit, "passed": metric.passed}
    return report
