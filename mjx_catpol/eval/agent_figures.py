"""Plots a trained agent's open-loop predictions, modes and sampled behaviors."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mjx_catpol.envs.env import ControlEnv
from mjx_catpol.eval.video import ObserveFn, make_observe_fn
from mjx_catpol.system.files import replace_atomically
from mjx_catpol.train.greedy import EvaluationRollouts, GreedyEvaluator
from mjx_catpol.train.trained_policy import TrainedPolicy

_EPISODE_COUNT = 6
_FRAMES_PER_ROW = 12
_CONTEXT_LENGTH = 8  # Frames that the world model observes.
_PREDICTION_LENGTH = 28  # Frames that it then predicts from actions alone.
_MAX_STATE_SUBPLOTS = 6


def write_agent_figures(
    env: ControlEnv, policy: TrainedPolicy, seed: int, output_directory: Path
) -> None:
    """Writes `prediction.png`, `behaviours.png` and, for a categorical policy, `modes.png`.

    Args:
      env: The policy's task with `obs="both"`. The policy receives only its own observations.
      policy: The trained policy.
      seed: Determines the initial states and the sampled actions.
      output_directory: Created if it does not exist.
    """
    evaluator, observe_fn = GreedyEvaluator(env, policy.agent), make_observe_fn(env)
    greedy_rollouts = evaluator(policy.weights, _EPISODE_COUNT, seed)
    sampled_rollouts = evaluator.sample_branches(policy.weights, _EPISODE_COUNT, seed)
    figures = {
        "prediction.png": _plot_prediction(policy, greedy_rollouts, observe_fn),
        "behaviours.png": _plot_behaviors(sampled_rollouts, observe_fn),
    }
    if policy.config.policy != "gaussian":
        figures["modes.png"] = _plot_modes(greedy_rollouts, policy.config.mode_classes, observe_fn)
    for filename, figure in figures.items():
        with replace_atomically(output_directory / filename) as temporary_path:
            figure.savefig(temporary_path, dpi=90)


def _plot_prediction(
    policy: TrainedPolicy, rollouts: EvaluationRollouts, observe_fn: ObserveFn
) -> Figure:
    """Plots the first observations of an episode and the world model's open-loop prediction."""
    targets = observe_fn(rollouts.record[0, : _CONTEXT_LENGTH + _PREDICTION_LENGTH])
    frame_count = len(targets["state"])
    previous_actions = jnp.pad(rollouts.action[0], ((1, 0), (0, 0)))[:frame_count]
    context = {
        name: jnp.asarray(targets[name][:_CONTEXT_LENGTH]) for name in policy.agent.spaces.obs
    }
    predictions = policy.agent.predict_observations(policy.weights, context, previous_actions)

    figure = Figure(figsize=(12, 2.6 * len(predictions) + 0.4), layout="constrained")
    figure.suptitle(f"The model observes {_CONTEXT_LENGTH} frames, then only the actions")
    subfigures = figure.subfigures(len(predictions), squeeze=False)[:, 0]
    for subfigure, (name, prediction) in zip(subfigures, predictions.items(), strict=True):
        if name == "pixels":
            indices = _select_frame_indices(frame_count)
            predicted_frames = np.clip(prediction, 0, 255).astype(np.uint8)
            target_axes, prediction_axes = subfigure.subplots(2, sharex=True)
            _show_frames(target_axes, targets[name][indices], indices, "truth")
            _show_frames(prediction_axes, predicted_frames[indices], indices, "model")
            prediction_axes.set_xlabel("frame")
            continue
        subplot_count = min(prediction.shape[1], _MAX_STATE_SUBPLOTS)
        subplots = subfigure.subplots(1, subplot_count, squeeze=False)[0]
        for index, axes in enumerate(subplots):
            axes.plot(targets[name][:, index], label="truth")
            axes.plot(prediction[:, index], "--", label="model")
            axes.axvline(_CONTEXT_LENGTH - 1, color="gray", lw=0.5)
            axes.set(title=f"state[{index}]", xlabel="frame")
        subplots[0].legend()
    return figure


def _plot_modes(rollouts: EvaluationRollouts, class_count: int, observe_fn: ObserveFn) -> Figure:
    """Plots each variable's class in the first episode, and class frequencies in all episodes."""
    mode = rollouts.mode  # [E, T, N]
    distinct_mode_count = len(np.unique(mode.reshape(-1, mode.shape[-1]), axis=0))
    frequencies = (mode[..., None] == np.arange(class_count)).mean((0, 1))  # [N, M]

    figure = Figure(figsize=(12, 5), layout="constrained")
    figure.suptitle(
        f"{len(mode)} greedy episodes use {distinct_mode_count:,} different modes,"
        f" and {np.count_nonzero(frequencies)} of the {frequencies.size} classes"
    )
    subplots = figure.subplot_mosaic(
        [["frames", "."], ["mode", "frequencies"], ["action", "."]],
        width_ratios=[4, 1],
        height_ratios=[1, 2, 1],
    )
    indices = _select_frame_indices(mode.shape[1])
    _show_frames(subplots["frames"], observe_fn(rollouts.record[0, indices])["pixels"], indices, "")
    colormap = (
        colormaps["tab10"] if class_count <= 10 else colormaps["turbo"].resampled(class_count)
    )
    subplots["mode"].imshow(colormap(mode[0].T), aspect="auto", interpolation="nearest")
    subplots["mode"].set(ylabel="variable (color: class)")
    subplots["action"].plot(rollouts.action[0], lw=0.8)
    subplots["action"].set(xlim=subplots["mode"].get_xlim(), xlabel="frame", ylabel="action")
    heatmap = subplots["frequencies"].imshow(
        np.ma.masked_equal(frequencies, 0), aspect="auto", vmin=0, vmax=1
    )
    subplots["frequencies"].set(xlabel="class")
    figure.colorbar(heatmap, label="fraction of frames")
    return figure


def _plot_behaviors(rollouts: EvaluationRollouts, observe_fn: ObserveFn) -> Figure:
    """Plots the first third of each episode, during which the episodes diverge."""
    indices = _select_frame_indices(max(rollouts.record.shape[1] // 3, 1))
    figure = Figure(figsize=(12, len(rollouts.score) + 0.9), layout="constrained")
    figure.suptitle("Sampled episodes from one initial state")
    subplots = figure.subplots(len(rollouts.score), sharex=True)
    for axes, records, score in zip(subplots, rollouts.record, rollouts.score, strict=True):
        label = "fault" if np.isnan(score) else f"score {score:.0f}"
        _show_frames(axes, observe_fn(records[indices])["pixels"], indices, label)
    subplots[-1].set_xlabel("frame")
    return figure


def _select_frame_indices(frame_count: int) -> np.ndarray:
    return np.linspace(0, frame_count - 1, _FRAMES_PER_ROW).round().astype(int)


def _show_frames(axes: Axes, frames: np.ndarray, indices: np.ndarray, label: str) -> None:
    """Shows `frames` in one row, with `indices` as their tick labels."""
    axes.imshow(np.hstack(list(frames)), extent=(0, len(indices), 0, 1))
    axes.set_xticks(np.arange(len(indices)) + 0.5, [str(index) for index in indices])
    axes.set(yticks=[], ylabel=label)
