"""Scores a trained run on complete greedy episodes, in MJX or in dm_control."""

import dataclasses
import os
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from mjx_catpol.backend import cache, detect_backend
from mjx_catpol.config.settings import Config, validate_settings
from mjx_catpol.envs import names
from mjx_catpol.envs.env import ControlEnv
from mjx_catpol.envs.registry import make_task
from mjx_catpol.errors import RunError, UserError
from mjx_catpol.eval.dm_control_env import DmControlEnv
from mjx_catpol.eval.video import make_observe_fn, write_video
from mjx_catpol.storage import faults, run_directory
from mjx_catpol.system import paths
from mjx_catpol.system.console import print_warning
from mjx_catpol.system.dm_control import require_dm_control
from mjx_catpol.train import task_identity
from mjx_catpol.train.factories import load_env
from mjx_catpol.train.greedy import GreedyEvaluator
from mjx_catpol.train.loop import get_spaces
from mjx_catpol.train.trained_policy import TrainedPolicy, load_policy

__all__ = ["Evaluation", "evaluate"]


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`. Its fields are the keys of `mjx-catpol eval --json`.

    Attributes:
      mean: The mean of `scores`.
      std: The standard deviation of `scores`.
      scores: The return of each episode without a fault.
      task: The task's label.
      sim: The simulator.
      step: The checkpoint's training step.
      seed: The seed of the initial states.
      faults: The number of episodes that a fault cut short, which have no score.
      fault_causes: That number by the value that was not finite: "action", "physics" or "reward".
    """

    mean: float
    std: float
    scores: list[float]
    task: str
    sim: str
    step: int
    seed: int
    faults: int
    fault_causes: dict[str, int]


class _EpisodeResults(NamedTuple):
    scores: list[float]
    fault_causes: dict[str, int]
    frames: np.ndarray | None  # uint8 [T, height, width, 3] of the first episode, if requested.


def evaluate(
    run: str | os.PathLike[str],
    episodes: int = 10,
    sim: Literal["mjx", "dm_control"] = "mjx",
    seed: int = 0,
    video: str | os.PathLike[str] | None = None,
    env: str | None = None,
    pictures: str | os.PathLike[str] | None = None,
) -> Evaluation:
    """Scores the latest checkpoint of a run with greedy actions.

    Args:
      run: The run directory.
      episodes: The number of episodes.
      sim: The simulator, which also renders the observations.
      seed: Determines the initial states.
      video: A .mp4 or .gif file for the first episode.
      env: The task file, if the run was trained on one. A task file is code, so it is loaded only
        if the caller names it.
      pictures: A directory for figures of the world model's predictions and the policy's modes.

    Returns:
      The episodes' returns and their statistics.

    Raises:
      UserError: An argument is invalid, the run has no checkpoint, its task has changed, or `sim`
        is "dm_control" and dm_control is not installed.
      RunError: A fault cut every episode short, or an output file cannot be written.
    """
    if not isinstance(episodes, int) or episodes < 1:
        raise UserError(f"--episodes must be at least 1, not {episodes}")
    if sim not in ("mjx", "dm_control"):
        raise UserError(f"--sim must be mjx or dm_control, not {sim!r}")
    validate_settings({"seed": seed})
    if video is not None:
        paths.check_output_path(video, "--video", paths.VIDEO_SUFFIXES)
    figure_directory = None if pictures is None else paths.check_output_path(pictures, "--pictures")
    run = Path(run).expanduser()
    config = _read_config(run, env)
    if sim == "dm_control":
        if config.env not in names.TASKS:
            raise UserError(f"--sim dm_control needs a suite task, not the task file {config.env}")
        require_dm_control()

    cache.enable_compilation_cache()
    task_fingerprint = task_identity.compute_task_fingerprint(config.env)
    task_identity.check_task_unchanged(run, config.env, task_fingerprint)
    policy = load_policy(run)
    run_directory.warn_if_mujoco_changed(run)
    run_episodes = _run_mjx_episodes if sim == "mjx" else _run_dm_control_episodes
    results = run_episodes(config, policy, episodes, seed, render=video is not None)
    if video is not None and results.frames is not None:
        seconds_per_frame = make_task(config.env).control_timestep * config.action_repeat
        write_video(video, results.frames, fps=1 / seconds_per_frame)
    if figure_directory is not None:
        # Deferred, because matplotlib is slow to import.
        from mjx_catpol.eval.agent_figures import write_agent_figures

        rendered_env = _load_compatible_env(config, policy, render=True)
        write_agent_figures(rendered_env, policy, seed, figure_directory)
    if causes := faults.describe_faults([faults.make_evaluation_metrics(results.fault_causes)]):
        if not results.scores:
            raise RunError(f"there is no score, because no episode was complete ({causes})")
        print_warning(f"the score excludes {causes}")
    return Evaluation(
        mean=float(np.mean(results.scores)),
        std=float(np.std(results.scores)),
        scores=results.scores,
        task=names.get_task_label(config.env),
        sim=sim,
        step=policy.step,
        seed=seed,
        faults=sum(results.fault_causes.values()),
        fault_causes=results.fault_causes,
    )


def _read_config(run: Path, task: str | None) -> Config:
    """Returns the settings of `run`, whose task must be `task` if that is given."""
    task = task and names.resolve_task(task)
    run_directory.read_spaces(run)  # Raises unless `run` is a valid run directory.
    config = Config(**run_directory.read_settings(run, task))
    if task and task != config.env:
        raise UserError(f"{run} is a run of {config.env}, not of --env {task}")
    return config


def _load_compatible_env(config: Config, policy: TrainedPolicy, *, render: bool) -> ControlEnv:
    """Returns the run's environment, after checking that its spaces still match the policy's."""
    if render:  # Records must hold the scene, even if the policy observes only the state.
        config = dataclasses.replace(config, obs="both")
    env = load_env(config, detect_backend())
    actual, expected = get_spaces(env), policy.agent.spaces
    if actual.action_size != expected.action_size or not expected.obs.items() <= actual.obs.items():
        raise UserError(f"the task has changed: it has {actual}, but the run expects {expected}")
    return env


def _run_mjx_episodes(
    config: Config, policy: TrainedPolicy, episode_count: int, seed: int, *, render: bool
) -> _EpisodeResults:
    env = _load_compatible_env(config, policy, render=render)
    rollouts = GreedyEvaluator(env, policy.agent)(policy.weights, episode_count, seed)
    return _EpisodeResults(
        scores=rollouts.get_complete_scores().tolist(),
        fault_causes=rollouts.count_faults(),
        frames=make_observe_fn(env)(rollouts.record[0])["pixels"] if render else None,
    )


def _run_dm_control_episodes(
    config: Config, policy: TrainedPolicy, episode_count: int, seed: int, *, render: bool
) -> _EpisodeResults:
    env = DmControlEnv(
        config.env,
        seed,
        obs=config.obs,
        action_repeat=config.action_repeat,
        image_size=config.image_size,
        camera=config.camera,
    )
    scores, frames = [], []
    for episode_index in range(episode_count):
        obs, memory, score, done = env.reset(), None, 0.0, False
        while not done:
            if render and episode_index == 0:
                frames.append(obs["pixels"] if "pixels" in obs else env.render_frame())
            action, memory = policy.act(obs, memory)
            obs, reward, done = env.step(np.asarray(action))
            score += float(reward)
        scores.append(score)
    no_faults = dict.fromkeys(faults.EVALUATION_FAULT_CAUSES, 0)  # dm_control raises instead.
    return _EpisodeResults(scores, no_faults, frames=np.array(frames) if render else None)
