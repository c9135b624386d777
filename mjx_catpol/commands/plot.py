"""`mjx-catpol plot`."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

import tyro

from mjx_catpol.commands import flags, output
from mjx_catpol.envs import names
from mjx_catpol.errors import UserError
from mjx_catpol.eval.aggregation import FinalScore, XAxis, compute_final_score, group_curves
from mjx_catpol.eval.curves import Curve, read_curves, write_score_file
from mjx_catpol.system import paths


@dataclasses.dataclass(frozen=True)
class Flags:
    """Print final scores over seeds, and plot learning curves."""

    runs: tyro.conf.Positional[list[Path]]
    """Run directories, directories that contain runs, or Dreamer's score files."""
    out: Path | None = None
    """Plot the curves to this .png, .svg or .pdf file."""
    x: XAxis = "steps"
    """The horizontal axis. Minutes include compilation."""
    env: str | None = None
    """Include only these comma-separated tasks."""
    scores: Path | None = None
    """Write the curves to this .json file, in Dreamer's format."""
    json: bool = False
    """Print one JSON document and nothing else."""


def main(argv: list[str]) -> int:
    """Reports the requested curves and returns the exit status."""
    args = flags.parse_flags(Flags, argv, "mjx-catpol plot")
    figure_path = args.out and paths.check_output_path(args.out, "--out", paths.FIGURE_SUFFIXES)
    score_path = args.scores and paths.check_output_path(args.scores, "--scores", (".json",))
    if score_path and score_path.resolve() in (path.expanduser().resolve() for path in args.runs):
        raise UserError(f"--scores {score_path} is also an input")
    curves = read_curves(args.runs)
    if args.env:
        tasks = names.resolve_suite_tasks(args.env)
        curves = [curve for curve in curves if curve.task in tasks]
        if not curves:
            raise UserError(f"no curve matches --env {args.env}")
    report_curves(curves, args.x, figure_path, as_json=args.json)
    if score_path:
        write_score_file(curves, score_path)
    return 0


def report_curves(
    curves: Sequence[Curve], x_axis: XAxis, figure_path: Path | None, *, as_json: bool = False
) -> None:
    """Prints the final score of each task and method, and plots `curves` if given a path."""
    groups = group_curves(curves, x_axis)
    final_scores = [compute_final_score(group) for group in groups]
    print(_format_json(final_scores) if as_json else _format_table(final_scores, x_axis))
    if figure_path:
        # Deferred, because matplotlib is slow to import.
        from mjx_catpol.eval.curve_figure import plot_curves

        plot_curves(groups, x_axis, figure_path)


def _format_json(final_scores: Sequence[FinalScore]) -> str:
    records = [
        {
            "task": score.task,
            "method": score.method,
            "seeds": score.seed_count,
            "at": score.x,
            "mean": score.mean,
            "interval": score.margin_of_error,
        }
        for score in final_scores
    ]
    return json.dumps(records)


def _format_table(final_scores: Sequence[FinalScore], x_axis: XAxis) -> str:
    titles = ["task", "method", "seeds", x_axis, "score", "95% interval"]
    rows = [
        [
            score.task,
            score.method,
            str(score.seed_count),
            f"{score.x:,.0f}" if x_axis == "steps" else f"{score.x:,.1f}",
            f"{score.mean:.0f}",
            "" if score.margin_of_error is None else f"+-{score.margin_of_error:.0f}",
        ]
        for score in final_scores
    ]
    widths = [max(map(len, column)) for column in zip(titles, *rows, strict=True)]
    lines = [
        output.format_table_header(titles, widths),
        *(output.format_table_row(row, widths) for row in rows),
    ]
    return "\n".join(lines)
