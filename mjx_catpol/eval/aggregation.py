"""Aggregates learning curves over seeds."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Literal

import numpy as np

from mjx_catpol.errors import UserError
from mjx_catpol.eval.curves import Curve

XAxis = Literal["steps", "minutes"]


@dataclasses.dataclass(frozen=True)
class CurveGroup:
    """The curves of one task and method, interpolated onto a common grid.

    Attributes:
      task: The task's label.
      method: The method's label.
      x: [points], steps or minutes, within the range that every seed covers.
      scores: [seeds, points].
    """

    task: str
    method: str
    x: np.ndarray
    scores: np.ndarray


@dataclasses.dataclass(frozen=True)
class FinalScore:
    """The statistics of a `CurveGroup` at its last point.

    Attributes:
      task: The task's label.
      method: The method's label.
      seed_count: The sample size.
      x: The steps or minutes of the last point.
      mean: The mean score over seeds.
      margin_of_error: Half the width of the 95% Student's t interval, or None for one seed.
    """

    task: str
    method: str
    seed_count: int
    x: float
    mean: float
    margin_of_error: float | None


def group_curves(curves: Sequence[Curve], x_axis: XAxis = "steps") -> list[CurveGroup]:
    """Returns one group for each task and method, sorted. No curve is extrapolated.

    Raises:
      UserError: A curve has no values on `x_axis`, or the ranges of a group's seeds are disjoint.
    """
    curves_by_label = collections.defaultdict(list)
    for curve in curves:
        if getattr(curve, x_axis) is None:
            raise UserError(f"{curve.method} comes from a score file, which has no minutes")
        curves_by_label[curve.task, curve.method].append(curve)
    groups = []
    for (task, method), members in sorted(curves_by_label.items()):
        xs = [getattr(curve, x_axis) for curve in members]
        grid = np.unique(np.concatenate(xs))
        grid = grid[(grid >= max(x[0] for x in xs)) & (grid <= min(x[-1] for x in xs))]
        if not len(grid):
            raise UserError(f"the seeds of {method} on {task} have no range of {x_axis} in common")
        scores = [np.interp(grid, x, curve.scores) for x, curve in zip(xs, members, strict=True)]
        groups.append(CurveGroup(task, method, x=grid, scores=np.array(scores)))
    return groups


def compute_final_score(group: CurveGroup) -> FinalScore:
    """Returns the mean and its confidence interval at the last point that every seed reached."""
    import scipy.stats  # Deferred, because it is slow to import.

    scores = group.scores[:, -1]
    margin_of_error = None
    if len(scores) > 1:
        margin_of_error = float(scipy.stats.t.ppf(0.975, len(scores) - 1) * scipy.stats.sem(scores))
    return FinalScore(
        task=group.task,
        method=group.method,
        seed_count=len(scores),
        x=float(group.x[-1]),
        mean=float(scores.mean()),
        margin_of_error=margin_of_error,
    )
