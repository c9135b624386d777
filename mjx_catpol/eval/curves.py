"""Reads learning curves from run directories, and reads and writes Dreamer's score files."""

import dataclasses
import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mjx_catpol.config.settings import FIELDS
from mjx_catpol.envs import names
from mjx_catpol.errors import UserError
from mjx_catpol.storage import faults, metrics_file, run_directory
from mjx_catpol.system.console import print_warning
from mjx_catpol.system.files import replace_atomically

type _Settings = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Curve:
    """The greedy scores of one run.

    Attributes:
      task: The task's label.
      method: The label that the seeds of one configuration share.
      seed: The seed, as a string because score files allow any label.
      steps: [points], ascending control steps.
      scores: [points], mean episode returns.
      source: The run directory or the score file.
      minutes: [points], wall-clock time, or None for a curve from a score file.
    """

    task: str
    method: str
    seed: str
    steps: np.ndarray
    scores: np.ndarray
    source: Path
    minutes: np.ndarray | None = None


class LoggedEvaluation(NamedTuple):
    """One evaluation in a run's `metrics.jsonl`. Its score is NaN if faults invalidated it."""

    step: int
    score: float
    seconds: float


def read_curves(paths: Sequence[Path]) -> list[Curve]:
    """Returns one curve for each task, method and seed at `paths`.

    It warns of faults, and of each score or curve that it omits.

    Args:
      paths: Run directories, directories to search recursively for runs, or score files.

    Raises:
      UserError: A path contains no run or is malformed, or there is no curve at all.
    """
    curves = []
    settings_by_run: dict[Path, _Settings] = {}
    for path in dict.fromkeys(path.expanduser().resolve() for path in paths):
        if path.is_file():
            curves += _read_score_file(path)
            continue
        for run in _find_runs(path):
            settings_by_run[run] = run_directory.read_config(run)
    all_settings = list(settings_by_run.values())
    for run, settings in settings_by_run.items():
        records = metrics_file.read_records(run)
        if causes := faults.describe_faults(records):
            print_warning(f"in {run}, {causes}")
        steps, scores, seconds = np.array(select_evaluations(records), float).reshape(-1, 3).T
        curve = Curve(
            task=_get_task_label(settings, all_settings),
            method=_get_method_label(settings, all_settings),
            seed=str(settings["seed"]),
            steps=steps,
            scores=scores,
            source=run,
            minutes=seconds / 60,
        )
        curves.append(curve)
    curves = _remove_repeated_seeds(filter(None, map(_remove_invalid_points, curves)))
    if not curves:
        raise UserError("there is no evaluation to plot")
    return curves


def select_evaluations(records: Iterable[metrics_file.Record]) -> list[LoggedEvaluation]:
    """Returns the evaluations among the `records` of a run's log."""
    return [
        LoggedEvaluation(
            record["step"], metrics_file.get_evaluation_score(record), record["seconds"]
        )
        for record in records
        if "eval/score" in record
    ]


def write_score_file(curves: Sequence[Curve], path: Path) -> None:
    """Writes `curves` in Dreamer's format: a JSON list of `{task, method, seed, xs, ys}`."""
    records = [
        {
            "task": f"dmc_{curve.task}" if curve.task in names.TASKS else curve.task,
            "method": curve.method,
            "seed": curve.seed,
            "xs": curve.steps.astype(int).tolist(),
            "ys": curve.scores.tolist(),
        }
        for curve in curves
    ]
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(records) + "\n")


def _remove_invalid_points(curve: Curve) -> Curve | None:
    """Returns the finite points of `curve`, or None if it has none."""
    label = f"seed {curve.seed} of {curve.method} on {curve.task} in {curve.source}"
    is_finite = np.isfinite(curve.steps) & np.isfinite(curve.scores)
    if not len(is_finite):
        print_warning(f"{label} has no evaluation yet, and is omitted")
    elif not is_finite.all():
        print_warning(
            f"{label} has no valid score in {np.sum(~is_finite)} of {len(is_finite)} evaluations, "
            f"the last at step {curve.steps[~is_finite][-1]:,.0f}; they are omitted"
        )
    if not is_finite.any():
        return None
    return dataclasses.replace(
        curve,
        steps=curve.steps[is_finite],
        scores=curve.scores[is_finite],
        minutes=None if curve.minutes is None else curve.minutes[is_finite],
    )


def _remove_repeated_seeds(curves: Iterable[Curve]) -> list[Curve]:
    """Keeps the longest curve of each seed, since a copy or rerun is not an independent sample."""
    retained: dict[tuple[str, str, str], Curve] = {}
    # Among equally long curves a run, which has minutes, precedes its export.
    for curve in sorted(curves, key=lambda curve: (-curve.steps[-1], curve.minutes is None)):
        longest = retained.setdefault((curve.task, curve.method, curve.seed), curve)
        if longest is not curve:
            print_warning(
                f"seed {curve.seed} of {curve.method} on {curve.task} is repeated; "
                f"using the curve in {longest.source}, not the one in {curve.source}"
            )
    return [retained[key] for key in sorted(retained)]


def _find_runs(directory: Path) -> list[Path]:
    candidates = (path.parent for path in directory.rglob(metrics_file.METRICS_FILENAME))
    runs = sorted(filter(run_directory.is_run_directory, candidates))
    if not runs:
        raise UserError(f"no run or score file at {directory}")
    return runs


def _get_task_label(settings: _Settings, all_settings: Sequence[_Settings]) -> str:
    """Returns the task's label, with a digest if different task files have that label."""
    label = names.get_task_label(settings["env"])
    identities = {
        _get_task_identity(other)
        for other in all_settings
        if names.get_task_label(other["env"]) == label
    }
    if settings["env"] in names.SUITE or (len(identities) == 1 and label not in names.SUITE):
        return label
    return f"{label}.py@{zlib.crc32(_get_task_identity(settings).encode()):08x}"


def _get_task_identity(settings: _Settings) -> str:
    identity = settings.get(run_directory.FINGERPRINT_KEY) or settings["env"]
    return json.dumps(identity, sort_keys=True)


def _get_method_label(settings: _Settings, all_settings: Sequence[_Settings]) -> str:
    """Returns the policy's name, followed by each setting that varies among that policy's runs."""
    policy_runs = [other for other in all_settings if other["policy"] == settings["policy"]]
    varying_names = [
        name
        for name, field in FIELDS.items()
        if name not in ("env", "seed")
        and not field.metadata.get("mutable_on_resume")
        and any(other.get(name) != settings.get(name) for other in policy_runs)
    ]
    if "preset" in varying_names and _is_determined_by_preset(policy_runs, varying_names):
        varying_names = ["preset"]
    assignments = (f"{name}={settings.get(name)}" for name in varying_names)
    return " ".join([settings["policy"], *assignments])


def _is_determined_by_preset(runs: Sequence[_Settings], setting_names: Sequence[str]) -> bool:
    combinations = {tuple(run.get(name) for name in setting_names) for run in runs}
    return len(combinations) == len({run["preset"] for run in runs})


def _read_score_file(path: Path) -> list[Curve]:
    curves = []
    try:
        for record in json.loads(path.read_bytes()):
            points = np.array([record["xs"], record["ys"]], float)
            steps, scores = points[:, np.argsort(points[0])]
            task = names.match_task_name(record["task"]) or record["task"]
            method, seed = str(record["method"]), str(record["seed"])
            curves.append(Curve(task, method, seed, steps, scores, source=path))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} is not a JSON list of {{task, method, seed, xs, ys}} records: {error!r}"
        ) from None
    return curves
