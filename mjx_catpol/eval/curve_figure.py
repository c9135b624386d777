"""Plots learning curves."""

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from mjx_catpol.eval.aggregation import CurveGroup, XAxis
from mjx_catpol.system.files import replace_atomically

_MAX_COLUMN_COUNT = 3
_MARKER_POINT_LIMIT = 30  # Curves with this many points or more have no markers.


def plot_curves(groups: Sequence[CurveGroup], x_axis: XAxis, path: Path) -> None:
    """Writes a subplot for each task, with each method's mean and standard deviation over seeds."""
    tasks = list(dict.fromkeys(group.task for group in groups))
    methods = list(dict.fromkeys(group.method for group in groups))
    column_count = min(len(tasks), _MAX_COLUMN_COUNT)
    row_count = math.ceil(len(tasks) / column_count)
    figure = Figure(figsize=(4.4 * column_count, 3.2 * row_count), layout="constrained")
    for index, task in enumerate(tasks, 1):
        axes = figure.add_subplot(row_count, column_count, index)
        axes.set(xlabel=x_axis, ylabel="greedy score")
        axes.set_title(task, parse_math=False)  # Labels from score files may contain `$`.
        task_groups = [group for group in groups if group.task == task]
        for group in task_groups:
            mean, std = group.scores.mean(0), group.scores.std(0)
            color = f"C{methods.index(group.method)}"
            axes.plot(group.x, mean, ".-" if len(mean) < _MARKER_POINT_LIMIT else "-", color=color)
            axes.fill_between(group.x, mean - std, mean + std, color=color, alpha=0.2, lw=0)
        labels = [f"{group.method} ({len(group.scores)})" for group in task_groups]
        for text in axes.legend(axes.lines, labels, fontsize="small").get_texts():
            text.set_parse_math(False)
        axes.grid(alpha=0.3)
    with replace_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=120)
