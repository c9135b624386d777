"""Renders a task under random actions."""

from pathlib import Path

import imageio.v3 as imageio
import jax
import numpy as np

from mjx_catpol.envs.env import ControlEnv
from mjx_catpol.errors import UserError
from mjx_catpol.eval.video import write_video
from mjx_catpol.system.files import replace_atomically

_STEPS_PER_ACTION = 10  # Independent actions at every step would cancel out.
_PNG_FRAME_COUNT = 8


def write_preview(env: ControlEnv, path: Path, step_count: int, seed: int) -> None:
    """Writes the start of an episode under random actions.

    Args:
      env: The task, with an action repeat of 1.
      path: A .gif or .mp4 file for a video, or a .png file for a row of evenly spaced frames.
      step_count: Control steps to simulate.
      seed: Determines the initial state and the actions.

    Raises:
      UserError: `step_count` exceeds the episode length.
    """
    if step_count > env.episode_length:
        raise UserError(
            f"--steps must be at most the episode length, {env.episode_length}, not {step_count}"
        )
    env_state, scenes = env.init_state(jax.random.PRNGKey(seed)), []
    actions = np.random.default_rng(seed).uniform(-1, 1, (step_count, env.action_size))
    for step in range(step_count):
        scenes.append(env.get_scene(env_state))
        env_state, _ = env.advance_state(env_state, actions[step // _STEPS_PER_ACTION])
    if path.suffix.lower() == ".png":
        indices = np.linspace(0, step_count - 1, _PNG_FRAME_COUNT).astype(int)
        image = np.hstack([env.render_scene(scenes[index]) for index in indices])
        with replace_atomically(path) as temporary_path:
            temporary_path.write_bytes(imageio.imwrite("<bytes>", image, extension=".png"))
    else:
        frames = np.array([env.render_scene(scene) for scene in scenes])
        write_video(path, frames, fps=1 / env.task.control_timestep)
