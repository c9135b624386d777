"""`mjx-catpol eval`."""

import contextlib
import dataclasses
import json
import sys
from pathlib import Path
from typing import Literal

import tyro

from mjx_catpol.commands import flags
from mjx_catpol.storage import run_directory


@dataclasses.dataclass(frozen=True)
class Flags:
    """Score a run's latest checkpoint on complete episodes with greedy actions."""

    run: tyro.conf.Positional[Path]
    """The run directory."""
    sim: Literal["mjx", "dm_control"] = "mjx"
    """The simulator, which also renders the frames."""
    episodes: int = 10
    """Number of episodes."""
    seed: int = 0
    """Seed of the initial states."""
    video: Path | None = None
    """Write the first episode to this .mp4 or .gif file."""
    pictures: Path | None = None
    """Write figures of the model's predictions, modes and sampled behaviors to this directory."""
    env: str | None = None
    """The task file, if the run was trained on one. It is loaded only if named here."""
    json: bool = False
    """Print one JSON document and nothing else."""


def main(argv: list[str]) -> int:
    """Scores a run, prints the result and returns the exit status."""
    args = flags.parse_flags(Flags, argv, "mjx-catpol eval")
    run_directory.read_spaces(args.run.expanduser())  # Rejects an invalid path before JAX loads.
    with contextlib.redirect_stdout(sys.stderr):  # Libraries and task files may print.
        from mjx_catpol.eval.score import evaluate

        result = evaluate(
            args.run,
            episodes=args.episodes,
            sim=args.sim,
            seed=args.seed,
            video=args.video,
            env=args.env,
            pictures=args.pictures,
        )
    if args.json:
        print(json.dumps(dataclasses.asdict(result)))
    else:
        print(
            f"{result.task} at step {result.step:,}, in {result.sim}: {result.mean:.1f} "
            f"(standard deviation {result.std:.1f} over {len(result.scores)} episodes)"
        )
    return 0
