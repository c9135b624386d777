"""`mjx-catpol count_kernels`."""

import dataclasses
import json
from typing import Any, Literal

from mjx_catpol.benchmark.gpus import GPUS
from mjx_catpol.commands import flags, output
from mjx_catpol.config.settings import Config
from mjx_catpol.envs import names

_PARTS = ("update", "physics", "reset", "render")
_TITLES = ("part", "kernels", "dynamic loops", "memory (MB)", "compile (s)")
_KERNEL_TITLES = ("generated kernel", "registers", "spills (B)", "local (B)", "assembly (s)")


@dataclasses.dataclass(frozen=True)
class Flags:
    """Compile the parts of training for an NVIDIA GPU, and count their kernels. This needs the
    cuda extra, but no GPU."""

    env: str = "cartpole_swingup"
    """A task's name, or the path of a task file."""
    gpu: Literal["h100", "a100", "rtx4090"] = "h100"
    """The GPU to compile for."""
    preset: Literal["gpu", "paper", "cpu", "debug"] = "gpu"
    """The training preset, which sets the learner and the batch sizes."""
    parts: str = "update,physics,render"
    """Comma-separated. update: one learner update. physics: one action of every environment.
    reset: an initial state for each. render: a frame for each."""
    batch_envs: int | None = None
    """The number of environments. The default is the preset's."""
    json: bool = False
    """Print one JSON document and nothing else."""


def main(argv: list[str]) -> int:
    """Compiles each part and prints its report."""
    args = flags.parse_flags(Flags, argv, "mjx-catpol count_kernels")
    parts = flags.parse_choices("--parts", args.parts, _PARTS)
    settings: dict[str, Any] = {} if args.batch_envs is None else {"batch_envs": args.batch_envs}
    config = Config(env=names.resolve_task(args.env), preset=args.preset, **settings)
    config.validate_combinations()
    reports = _compile_parts(config, args.gpu, parts)
    if args.json:
        header = {"env": config.env, "gpu": args.gpu, "preset": args.preset}
        print(json.dumps(header | {"batch_envs": config.batch_envs} | reports))
    else:
        print(_format_tables(reports))
    return 0


def _compile_parts(config: Config, gpu_name: str, parts: list[str]) -> dict[str, Any]:
    # Deferred, so that invalid flags are rejected before JAX loads.
    import jax

    from mjx_catpol.backend import make_accelerator_backend
    from mjx_catpol.benchmark import cross_compilation
    from mjx_catpol.benchmark.parts import PARTS
    from mjx_catpol.train.factories import load_env

    cross_compilation.require_cuda_packages()
    jax.config.update("jax_platforms", "cpu")  # A local GPU is neither needed nor allocated.
    jax.config.update("jax_enable_compilation_cache", False)
    gpu, reports = GPUS[gpu_name], {}
    backend = make_accelerator_backend(gpu.compute_capability)
    env = load_env(config, backend)
    for part in parts:
        report = cross_compilation.compile_for_gpu(gpu, *PARTS[part](config, env, backend))
        kernels = [kernel._asdict() for kernel in report.generated_kernels]
        reports[part] = dataclasses.asdict(report) | {"generated_kernels": kernels}
    return reports


def _format_tables(reports: dict[str, Any]) -> str:
    part_rows, kernel_rows = [], []
    for part, report in reports.items():
        memory, seconds = f"{report['memory_bytes'] / 1e6:,.1f}", f"{report['compile_seconds']:.1f}"
        part_rows.append((part, report["kernels"], report["dynamic_loops"], memory, seconds))
        for kernel in report["generated_kernels"]:
            name, *counts, seconds = kernel.values()
            kernel_rows.append((f"{part}: {name}", *counts, f"{seconds:.1f}"))
    tables = []
    for titles, rows in ((_TITLES, part_rows), (_KERNEL_TITLES, kernel_rows)):
        widths = [
            max(len(str(cell)) for cell in column) for column in zip(titles, *rows, strict=True)
        ]
        lines = [output.format_table_row(row, widths) for row in rows]
        if rows:
            tables.append("\n".join([output.format_table_header(titles, widths), *lines]))
    return "\n\n".join(tables)
