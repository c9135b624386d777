"""`mjx-catpol envs`."""

import dataclasses
import json
from pathlib import Path

import tyro

from mjx_catpol.commands import flags, output
from mjx_catpol.config.settings import FIELDS, validate_settings
from mjx_catpol.envs import names
from mjx_catpol.errors import UserError
from mjx_catpol.system import host, paths

_TITLES = ("task", "actions", "state", "dofs", "control step (s)", "physics steps")
_PREVIEW_SUFFIXES = (*paths.VIDEO_SUFFIXES, ".png")
_VIDEO_COPY_COUNT = 2  # The rendered frames, and the array that stacks them.


@dataclasses.dataclass(frozen=True)
class Flags:
    """List the tasks with their sizes, or write a preview of one under random actions."""

    task: tyro.conf.Positional[str | None] = None
    """The task to preview: a name, or the path of a .py task file."""
    out: Path | None = None
    """A .gif or .mp4 video, or a .png of eight frames. By default TASK.gif, unless it exists."""
    steps: int = 200
    """Control steps in the preview, up to one episode."""
    image_size: int = 256
    """Height and width of a frame, in pixels."""
    camera: str | None = None
    """A camera of the model, by name or index. By default the task's camera."""
    seed: int = 0
    """Seed of the initial state and the actions."""
    json: bool = False
    """Print one JSON document and nothing else."""


def main(argv: list[str]) -> int:
    """Lists the tasks or previews one, and returns the exit status."""
    args = flags.parse_flags(Flags, argv, "mjx-catpol envs")
    if args.task is not None:
        _preview_task(names.resolve_task(args.task), args)
    elif args.out:
        raise UserError("--out needs a task to preview")
    else:
        _list_tasks(as_json=args.json)
    return 0


def _preview_task(task: str, args: Flags) -> None:
    default_path = Path(f"{names.get_task_label(task)}.gif")
    output_path = paths.check_output_path(args.out or default_path, "--out", _PREVIEW_SUFFIXES)
    if not args.out and output_path.exists():
        raise UserError(f"{output_path} exists; pass it as --out to overwrite it")
    if args.steps < 1:
        raise UserError(f"--steps must be at least 1, not {args.steps}")
    validate_settings({"seed": args.seed})
    _check_preview_size(args, is_video=output_path.suffix.lower() in paths.VIDEO_SUFFIXES)
    camera = int(args.camera) if args.camera and args.camera.isdecimal() else args.camera

    # Deferred, so that invalid flags are rejected before JAX loads.
    from mjx_catpol.backend import cache
    from mjx_catpol.envs.env import load
    from mjx_catpol.eval.preview import write_preview

    cache.enable_compilation_cache()
    env = load(task, "pixels", action_repeat=1, image_size=args.image_size, camera=camera)
    write_preview(env, output_path, args.steps, args.seed)
    print(json.dumps({"preview": str(output_path)}) if args.json else f"wrote {output_path}")


def _check_preview_size(args: Flags, *, is_video: bool) -> None:
    """Rejects frames that exceed memory, before the renderer spends minutes on their size."""
    max_image_size = FIELDS["image_size"].metadata["maximum"]
    if args.image_size > max_image_size:
        raise UserError(f"--image_size must be at most {max_image_size:,}, not {args.image_size}")
    required_bytes = _VIDEO_COPY_COUNT * args.steps * 3 * args.image_size**2
    if is_video and required_bytes > (available_bytes := host.get_usable_memory_bytes()):
        raise UserError(
            f"this preview needs at least {required_bytes / 1e9:,.1f} GB, but "
            f"{available_bytes / 1e9:,.1f} GB is available. Reduce --image_size or --steps"
        )


def _list_tasks(*, as_json: bool) -> None:
    if as_json:
        print(json.dumps({task: _get_task_sizes(task) for task in names.TASKS}))
        return
    widths = [max(map(len, names.TASKS)), *map(len, _TITLES[1:])]
    print(output.format_table_header(_TITLES, widths))
    for task in names.TASKS:
        print(output.format_table_row([task, *_get_task_sizes(task).values()], widths), flush=True)


def _get_task_sizes(task: str) -> dict[str, float]:
    from mjx_catpol.envs.env import load

    env = load(task, "state")
    return {
        "action_size": env.action_size,
        "state_size": env.state_size,
        "dofs": env.task.model.nv,
        "control_timestep": round(env.task.control_timestep, 6),
        "substeps": env.task.substeps,
    }
